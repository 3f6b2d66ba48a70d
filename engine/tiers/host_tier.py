"""Blocks in host memory, under the names that they had in the pool. For the engine's thread.

It is a second `BlockPool`. A block is in one of the two, so their sizes add up.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any

from shoal.engine.cache.block_pool import BlockPool
from shoal.engine.plan import Capacity
from shoal.engine.tiers.pages import PageIndex, PageName
from shoal.engine.tiers.runner import TierRunner


class HostTier:
    def __init__(self, pool: BlockPool, capacity: Capacity, runner: TierRunner) -> None:
        self.index = PageIndex(capacity)
        self.slots = BlockPool(runner.num_slots, pool.journal)
        self.note_cached: Callable[[Hashable], None] = lambda name: None
        self._pool, self._runner = pool, runner
        self._ahead = 2 * capacity.blocks_for(capacity.max_batch_tokens) * runner.asynchronous
        self._arriving: list[tuple[int, Hashable]] = []
        self._is_copying = self._is_restoring = self._has_evicted = False
        if runner.keeps_evicted:
            pool.watcher = self

    @property
    def is_empty(self) -> bool:
        return self.slots.num_blank == self.slots.num_blocks

    @property
    def has_arrivals(self) -> bool:
        return bool(self._arriving)

    def has(self, page: PageName) -> bool:
        """In the pool, in host memory, or partly in each."""
        pool, slots = self._pool, self.slots
        return all(
            pool.find(name) is not None or slots.find(name) is not None
            for name in self.index.names(page)
        )

    def on_cached(self, name: Hashable) -> None:
        self.note_cached(name)

    def on_evicted(self, block: int, name: Hashable) -> None:
        self._has_evicted = True
        self._keep(block, name)
        if not self._is_restoring:  # the next plan writes the block
            self._fence()

    def begin_step(self) -> None:
        """What was restored beside the last step can be used from this one on."""
        self._fence()
        arrived, self._arriving = self._arriving, []
        for block, name in arrived:
            self._pool.publish(block, name)
        self._pool.release(block for block, _ in reversed(arrived))

    def end_step(self) -> None:
        """Copy out what is about to be evicted, so that no step has to wait for that."""
        if self._has_evicted and self._ahead:
            self._has_evicted = False
            for block, name in [*islice(self._pool.cached(), min(self._ahead, self._half))]:
                if self.slots.find(name) is None:
                    self._keep(block, name)

    def touch(self, pages: Sequence[PageName]) -> None:
        for page in reversed(pages):
            for name in self.index.names(page):
                for tier in self._pool, self.slots:
                    if (block := tier.find(name)) is not None:
                        tier.touch(block)

    def restore(self, pages: Sequence[PageName]) -> None:
        """Start to bring them into the pool, as far as it has free blocks."""
        pool, slots = self._pool, self.slots
        names = [name for page in pages for name in self.index.names(page)]
        there = [(block, name) for name in names if (block := pool.find(name)) is not None]
        lacking = [name for name in names if pool.find(name) is None]
        sources = [(slot, name) for name in lacking if (slot := slots.find(name)) is not None]
        # Held, so that making room for one cannot evict another.
        pool.share(block for block, _ in there)
        slots.share(slot for slot, _ in sources)
        self._arriving += there
        self._is_restoring = True
        for slot, name in sources:
            if (block := _take_like(pool, slots, slot)) is not None:
                self._runner.copy_in(pool.blocks_of(block), slots.blocks_of(slot))
                self._is_copying = True
                self._arriving.append((block, name))
                slots.withdraw(slot)
            slots.release([slot])
        self._is_restoring = False

    def stage(self, pages: Sequence[PageName]) -> tuple[list[PageName], list[int]]:
        """Hold a slot for each block of the pages that are here. `collect` lets them go."""
        found, held = [], []
        for page in pages:
            if not self.has(page) or self.slots.num_free < self.index.num_blocks(page):
                continue
            names = self.index.names(page)
            kept = {name: slot for name in names if (slot := self.slots.find(name)) is not None}
            self.slots.share(kept.values())
            for name in names:
                held.append(kept[name] if name in kept else self._copy_out(self._pool.find(name)))
            found.append(page)
        self._fence()
        return found, held

    def collect(self, held: Sequence[int]) -> Any:
        raw = self._runner.read([slot for first in held for slot in self.slots.blocks_of(first)])
        self.slots.release(held)
        return raw

    def land(self, pages: Sequence[PageName], raw: Any) -> None:
        """Take pages in, and on into the pool if it has room. They fit the slots that are free."""
        slots, taken = self.slots, []
        for page in pages:
            size = self.index.bundle_size(page)
            for name in self.index.names(page):
                taken.append((slots.take_bundle(size) if size else slots.take(), name))
        self._runner.write([slot for first, _ in taken for slot in slots.blocks_of(first)], raw)
        for slot, name in taken:
            if self._pool.find(name) is None:
                slots.publish(slot, name)
        slots.release(slot for slot, _ in reversed(taken))
        self.restore(pages)

    @property
    def _half(self) -> int:
        return self.slots.num_blocks // 2

    def _keep(self, block: int, name: Hashable) -> None:
        if (slot := self.slots.find(name)) is not None:
            self.slots.touch(slot)
        elif self.slots.num_free >= len(self._pool.blocks_of(block)):
            self.slots.publish(slot := self._copy_out(block), name)
            self.slots.release([slot])

    def _copy_out(self, block: int | None) -> int:
        assert block is not None
        slot = _take_like(self.slots, self._pool, block)
        assert slot is not None
        self._runner.copy_out(self._pool.blocks_of(block), self.slots.blocks_of(slot))
        self._is_copying = True
        return slot

    def _fence(self) -> None:
        if self._is_copying:
            self._is_copying = False
            self._runner.fence()


def _take_like(pool: BlockPool, other: BlockPool, block: int) -> int | None:
    """A block, or a bundle if the other pool's is one. None if there is no room."""
    size = len(other.blocks_of(block))
    if pool.num_free < size:
        return None
    return pool.take_bundle(size) if block in other.bundles else pool.take()
