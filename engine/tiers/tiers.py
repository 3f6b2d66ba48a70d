"""Brings a waiting sequence's prefix back into the pool, if that is quicker than computing it."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from shoal.engine.cache.paged_cache import PagedCache, PrefixHit
from shoal.engine.errors import Unavailable
from shoal.engine.inputs import BlockHash
from shoal.engine.messages import EngineStats
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.restoring import Restorer
from shoal.engine.scheduling.sequence import Sequence
from shoal.engine.settings import KvOffload
from shoal.engine.tiers.desk import PageDesk
from shoal.engine.tiers.disk import DiskTier
from shoal.engine.tiers.host_tier import HostTier
from shoal.engine.tiers.pages import PageName
from shoal.engine.tiers.runner import TierRunner
from shoal.engine.tiers.saver import Saver

DISK_PATIENCE_S = 30.0  # after which a prefix that has not come is computed
_LAST_SAVES_S = 10.0
_IDLE_S = 0.001  # a load needs the engine's thread too, between two steps


class _Load(NamedTuple):
    work: Future[None]
    first_block: BlockHash  # that it brings
    give_up_at: float


class Tiers(Restorer):
    def __init__(
        self, cache: PagedCache, capacity: Capacity, runner: TierRunner, settings: KvOffload
    ) -> None:
        self._cache, self._runner, self._size = cache, runner, capacity.block_size
        self._host = host = HostTier(cache.pool, capacity, runner)
        self._disk = self._saver = None
        if settings.disk:
            self._disk = DiskTier(settings.folder(), settings.disk, runner.key, self._note_on_disk)
        self.desk = PageDesk(cache.pool, host, self._disk, runner)
        if self._disk:
            self._saver = saver = Saver(
                self.desk, self._disk, capacity.num_blocks + runner.num_slots
            )
            host.note_cached = lambda name: saver.note(host.index.page(name))
        self._reader = ThreadPoolExecutor(1, "shoal-disk")
        self._loads: dict[Sequence, _Load] = {}
        self._tried: dict[Sequence, set[str]] = {}  # each tier once, for each stay in the queue
        self._host_tokens = self._disk_tokens = 0
        self._is_closed = False

    @property
    def is_busy(self) -> bool:
        return self._host.has_arrivals or bool(self._loads)

    def is_loading(self, sequence: Sequence, hit: PrefixHit) -> bool:
        if self._disk is None or self._is_closed:
            return False
        # Its own load may have brought every block, and yet not be counted.
        if any(
            s is sequence or load.first_block == hit.next_hash for s, load in self._loads.items()
        ):
            return True
        if hit.next_hash is None:
            return False
        hashes, index = self._hashes_once(sequence, "disk"), self._host.index
        in_memory, length = index.reach(hashes, self._host.has), index.reach(hashes, self.desk.has)
        pages = index.needed(hashes, length)
        lacking = [page for page in pages if not self._host.has(page)]
        if not self.desk.is_worth(lacking, length - in_memory):
            return False
        self._host.touch(pages)
        work = self._reader.submit(self._load, lacking, (length - in_memory) * self._size)
        self._loads[sequence] = _Load(work, hit.next_hash, time.monotonic() + DISK_PATIENCE_S)
        return True

    def is_restoring(self, sequence: Sequence, hit: PrefixHit) -> bool:
        if self._host.is_empty or hit.next_hash is None:
            return False
        hashes, index = self._hashes_once(sequence, "host"), self._host.index
        length = index.reach(hashes, self._host.has)
        if not self.desk.is_worth(
            index.needed(hashes, length, hit.num_blocks), length - hit.num_blocks
        ):
            return False
        self._host.restore(index.needed(hashes, length))
        self._host_tokens += (length - hit.num_blocks) * self._size
        return True

    def leave_queue(self, sequence: Sequence) -> None:
        self._tried.pop(sequence, None)
        if load := self._loads.pop(sequence, None):
            load.work.cancel()

    def begin_step(self) -> None:
        self._host.begin_step()
        for sequence, load in [*self._loads.items()]:
            if load.work.done() or time.monotonic() > load.give_up_at:
                self._loads.pop(sequence).work.cancel()

    def end_step(self, *, is_idle: bool) -> None:
        self._host.end_step()
        if is_idle and self._loads and not self._host.has_arrivals:
            wait([load.work for load in self._loads.values()], _IDLE_S, FIRST_COMPLETED)

    def stats(self) -> dict[str, int]:
        if not self._runner.keeps_evicted:
            return {}
        slots, disk = self._host.slots, self._disk
        return {
            "host_blocks": slots.num_blocks,
            "used_host_blocks": slots.num_blocks - slots.num_blank,
            "disk_bytes": disk.used_bytes if disk else 0,
            "host_tokens": self._host_tokens,
            "disk_tokens": self._disk_tokens,
            "damaged_pages": disk.num_damaged if disk else 0,
        }

    def count_on_from(self, earlier: EngineStats) -> None:
        self._host_tokens, self._disk_tokens = earlier.host_tokens, earlier.disk_tokens
        if self._disk:
            self._disk.num_damaged = earlier.damaged_pages

    def close(self) -> None:
        """From another thread, while the engine still runs, so that it can save what is left."""
        self._is_closed = True
        self.desk.between_steps(partial(self._reader.shutdown, wait=False, cancel_futures=True))
        if self._saver:
            self._saver.finish(_LAST_SAVES_S)

    def _hashes_once(self, sequence: Sequence, tier: str) -> list[BlockHash]:
        """None the second time: what came back and was evicted again could do so for ever."""
        if tier in (tried := self._tried.setdefault(sequence, set())):
            return []
        tried.add(tier)
        return self._cache.hashes(sequence, 0, sequence.score_from // self._size)

    def _load(self, pages: list[PageName], num_tokens: int) -> None:
        with suppress(Unavailable):
            if self.desk.load(pages):
                self._disk_tokens += num_tokens

    def _note_on_disk(self, page: PageName, is_there: bool) -> None:
        if page.kind == 0:  # the kind that speaks for all
            self._cache.pool.journal.record_on_disk(page.hash, is_there)
