"""Reference-counted KV blocks. A released block keeps its name until its memory is needed."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Protocol

from shoal.engine.cache.journal import CacheJournal


class _Shelf:
    """Cached blocks, least recently used first, each with the size of its bundle."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[int, int] = OrderedDict()
        self.num_blocks = 0

    def add(self, block: int, size: int) -> None:
        self.sizes[block] = size
        self.num_blocks += size

    def remove(self, block: int) -> None:
        self.num_blocks -= self.sizes.pop(block)


class PoolWatcher(Protocol):
    """Hears of the cached blocks that are more than spares."""

    def on_cached(self, name: Hashable) -> None:
        """Its last holder has let it go."""

    def on_evicted(self, block: int, name: Hashable) -> None:
        """It is about to be given to another."""


class BlockPool:
    """Every block is held, cached (named, unheld and evictable) or blank.

    A bundle is several blocks that come and go together. Its first block stands for all of them.
    """

    def __init__(self, num_blocks: int, journal: CacheJournal | None = None) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        self.bundles: dict[int, array[int]] = {}
        self.journal = journal or CacheJournal()
        self.watcher: PoolWatcher | None = None
        # A stack, so that memory which was touched before is used again first.
        self._blank = list(reversed(range(num_blocks)))
        # Spares are kept on a guess. Evicting from the larger shelf limits them to half the cache.
        self._cached, self._spares = _Shelf(), _Shelf()
        self._block_named: dict[Hashable, int] = {}
        self._name_of: dict[int, Hashable] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + self._cached.num_blocks + self._spares.num_blocks

    @property
    def num_blank(self) -> int:
        return len(self._blank)

    def cached(self) -> Iterator[tuple[int, Hashable]]:
        """The blocks that nobody holds, spares aside, and their names. The next to go is first."""
        return ((block, self._name_of[block]) for block in self._cached.sizes)

    def hottest(self) -> Iterator[Hashable]:
        """The names of the blocks that several hold, and then of those released last."""
        yield from (name for block, name in self._name_of.items() if self.ref_counts[block] > 1)
        yield from map(self._name_of.__getitem__, reversed(self._cached.sizes))

    def blocks_of(self, first: int) -> Sequence[int]:
        return self.bundles.get(first, (first,))

    def touch(self, block: int) -> None:
        """Count it as just used."""
        for shelf in self._cached, self._spares:
            if block in shelf.sizes:
                shelf.sizes.move_to_end(block)

    def take(self) -> int:
        """Hold one block for writing. The caller has checked `num_free`."""
        if not self._blank:
            self._evict()
        block = self._blank.pop()
        self.ref_counts[block] = 1
        return block

    def take_bundle(self, size: int) -> int:
        while len(self._blank) < size:
            self._evict()
        blocks = array("i", reversed(self._blank[-size:]))
        del self._blank[-size:]
        self.bundles[blocks[0]], self.ref_counts[blocks[0]] = blocks, 1
        return blocks[0]

    def share(self, blocks: Iterable[int]) -> None:
        ref_counts = self.ref_counts
        for block in blocks:
            if not ref_counts[block]:
                (self._spares if block in self._spares.sizes else self._cached).remove(block)
            ref_counts[block] += 1

    def release(self, blocks: Iterable[int], *, as_spares: bool = False) -> None:
        """Of the blocks that this frees, the earlier ones will be evicted first."""
        ref_counts, shelf = self.ref_counts, self._spares if as_spares else self._cached
        for block in blocks:
            ref_counts[block] -= 1
            if ref_counts[block]:
                continue
            if block in self._name_of:
                shelf.add(block, len(self.bundles.get(block, (block,))))
                if self.watcher and not as_spares:
                    self.watcher.on_cached(self._name_of[block])
            else:
                self._make_blank(block)

    def find(self, name: Hashable) -> int | None:
        return self._block_named.get(name)

    def is_named(self, block: int) -> bool:
        return block in self._name_of

    def publish(self, block: int, name: Hashable) -> None:
        """Offer a block whose KV exists and is final. The first block to get a name keeps it."""
        if name not in self._block_named and block not in self._name_of:
            self._block_named[name] = block
            self._name_of[block] = name
            self.journal.record(name, cached=True)

    def withdraw(self, block: int) -> None:
        """Take away a block's name, if it has one, so that its holder may overwrite it."""
        if (name := self._name_of.pop(block, None)) is not None:
            del self._block_named[name]
            self.journal.record(name, cached=False)

    def drop_spare(self, name: Hashable) -> None:
        """Evict it now, unless somebody has found a use for it."""
        if (block := self.find(name)) is not None and block in self._spares.sizes:
            self._drop(self._spares, block)

    def check(self) -> None:
        """Raise unless each block is in exactly one state."""
        held = [block for block, count in enumerate(self.ref_counts) if count > 0]
        firsts = [*held, *self._cached.sizes, *self._spares.sizes]
        in_use = [block for first in firsts for block in self.blocks_of(first)]
        if sorted([*in_use, *self._blank]) != list(range(self.num_blocks)):
            raise AssertionError("held, cached and blank blocks do not add up to the pool")
        if {block: name for name, block in self._block_named.items()} != self._name_of:
            raise AssertionError("the prefix index disagrees with itself")
        if any(block in self._name_of for block in self._blank):
            raise AssertionError("a blank block still has a name")

    def _evict(self) -> None:
        shelf = self._spares if self._spares.num_blocks > self._cached.num_blocks else self._cached
        block = next(iter(shelf.sizes))
        if self.watcher and shelf is self._cached:
            self.watcher.on_evicted(block, self._name_of[block])
        self._drop(shelf, block)

    def _drop(self, shelf: _Shelf, block: int) -> None:
        shelf.remove(block)
        self.withdraw(block)
        self._make_blank(block)

    def _make_blank(self, block: int) -> None:
        self._blank += reversed(self.bundles.pop(block, (block,)))
