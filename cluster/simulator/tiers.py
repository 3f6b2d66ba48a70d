"""A simulated replica's tiers and transfers. The host tier is the real one, with no bytes in it."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from shoal.cluster.simulator.cost import CostModel
from shoal.engine.inputs import BlockHash
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.settings import KvOffload
from shoal.engine.tiers.pages import Page, PageName
from shoal.engine.tiers.tiers import Tiers


class Delivery(NamedTuple):
    """A prefix on its way to a pool, from the replica's disk or from a peer."""

    hashes: Sequence[BlockHash]  # from the prompt's start
    arrives_s: float


class _Copies:
    """The `TierRunner`. Copies out are made ahead of time, so only those in hold a step up."""

    key, keeps_evicted, asynchronous, bytes_worth_a_token = "", True, False, math.inf

    def __init__(self, num_slots: int) -> None:
        self.num_slots, self.page_sizes, self.blocks_in = num_slots, [1], 0

    def copy_in(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        self.blocks_in += len(blocks)

    def copy_out(self, blocks: Sequence[int], slots: Sequence[int]) -> None: ...

    def fence(self) -> None: ...

    def read(self, slots: Sequence[int]) -> Any: ...

    def write(self, slots: Sequence[int], raw: Any) -> None: ...

    def to_pages(self, names: Sequence[PageName], raw: Any) -> list[Page]:
        return [Page(name, b"") for name in names]

    def to_raw(self, pages: Sequence[Page]) -> Any: ...


class SimulatedTiers:
    """A replica takes one delivery at a time. Sending costs it nothing."""

    def __init__(
        self, scheduler: Scheduler, host_blocks: int, disk_blocks: int, cost: CostModel
    ) -> None:
        self.disk_tokens = self.fetched_tokens = 0
        self.fetch_seconds = 0.0
        self._pool, self._size = scheduler.cache.pool, scheduler.capacity.block_size
        self._cost, self._copies = cost, _Copies(host_blocks)
        self._host: Tiers | None = None
        if host_blocks:
            self._host = Tiers(scheduler.cache, scheduler.capacity, self._copies, KvOffload())
            scheduler.tiers = self._host
        self._disk: OrderedDict[BlockHash, None] = OrderedDict()
        self._disk_blocks = disk_blocks
        self._free_at_s = 0.0

    def take_copy_seconds(self) -> float:
        """Of the copies from host memory that have started since the last call."""
        blocks, self._copies.blocks_in = self._copies.blocks_in, 0
        return blocks * self._size * self._cost.host_token_s

    def save(self, hashes: Sequence[BlockHash]) -> None:
        """Write to disk the blocks that a request has let go."""
        if not self._disk_blocks:
            return
        for name in reversed(hashes):
            self._disk[name] = None
            self._disk.move_to_end(name)
            self._pool.journal.record_on_disk(name, True)
        while len(self._disk) > self._disk_blocks:
            self._pool.journal.record_on_disk(self._disk.popitem(last=False)[0], False)

    def order(
        self, hashes: Sequence[BlockHash], peer: "SimulatedTiers | None", now_s: float
    ) -> Delivery | None:
        """Start to bring what its disk, and then the peer, can add to the prefix in memory."""
        if peer is None and not self._disk:
            return None
        cost, size = self._cost, self._size
        in_memory, own = self._reach(hashes)
        seconds = (own - in_memory) * size * cost.disk_token_s + cost.fetch_s * (own > in_memory)
        self.disk_tokens += (own - in_memory) * size
        peer_in_memory, length = peer._reach(hashes) if peer else (0, 0)
        if length > own:
            on_disk = length - max(peer_in_memory, own)
            per_block = (length - own) * cost.peer_token_s + on_disk * cost.disk_token_s
            self.fetched_tokens += (length - own) * size
            self.fetch_seconds += (fetch_s := cost.fetch_s + size * per_block)
            seconds += fetch_s
        if max(own, length) == in_memory:
            return None
        self._free_at_s = max(self._free_at_s, now_s) + seconds
        return Delivery(hashes[: max(own, length)], self._free_at_s)

    def land(self, delivery: Delivery) -> None:
        """Cache it, as far as the pool has room."""
        pool, held = self._pool, []
        for name in delivery.hashes:
            if (block := pool.find(name)) is not None:
                pool.share([block])
            elif self._is_in_memory(name):
                continue
            elif pool.num_free:
                pool.publish(block := pool.take(), name)
            else:
                break
            held.append(block)
        pool.release(reversed(held))

    def _reach(self, hashes: Sequence[BlockHash]) -> tuple[int, int]:
        """The leading blocks that are in memory, and those that are in any tier."""
        in_memory = len([*takewhile(self._is_in_memory, hashes)])
        rest = takewhile(lambda h: h in self._disk or self._is_in_memory(h), hashes[in_memory:])
        return in_memory, in_memory + len([*rest])

    def _is_in_memory(self, name: BlockHash) -> bool:
        if self._host:
            return self._host.desk.has(PageName(0, name))
        return self._pool.find(name) is not None
