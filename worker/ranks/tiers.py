"""A group of ranks as the engine's `TierRunner`."""

from collections.abc import Sequence

import numpy as np

from shoal.worker.loading.fingerprint import digest_of
from shoal.worker.pages.layout import PageLayout, Raw
from shoal.worker.ranks.commands import (
    CopyBlocks,
    SendSlots,
    WriteSlots,
    encode_command,
)
from shoal.worker.ranks.group import RankGroup

# Operations of the device for each byte that it can copy in. A token takes about as many as the
# weights have bytes.
OPERATIONS_PER_BYTE = {"cpu": 16, "cuda": 4096}


class RankTiers:
    def __init__(self, group: RankGroup) -> None:
        self._group, rank, settings = group, group.leader, group.settings
        layout = PageLayout(rank.blueprint)
        self.page_sizes, self.to_pages, self.to_raw = (
            layout.page_sizes,
            layout.to_pages,
            layout.to_raw,
        )
        self.num_slots, self.keeps_evicted = rank.slots.count, rank.keeps_evicted
        self.asynchronous = group.asynchronous
        weights = sum(usage.weights for usage in group.memory_plan.usage)
        self.bytes_worth_a_token = weights / OPERATIONS_PER_BYTE[settings.device]
        # The fingerprint, less the number of ranks: KV from another number rounds no worse.
        self.key = digest_of(
            group.fingerprint.model, group.arithmetic, group.head_digest
        ) + digest_of(settings.block_size, self.page_sizes)

    def copy_out(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        self._copies().others.extend((False, *pair) for pair in zip(blocks, slots, strict=True))

    def copy_in(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        self._copies().others.extend((True, *pair) for pair in zip(blocks, slots, strict=True))

    def fence(self) -> None:
        copies = self._copies()
        awaited = copies.awaited or []
        awaited += copies.others
        self._group.deferred = CopyBlocks(awaited, [])

    def read(self, slots: Sequence[int]) -> Raw:
        self._group.run_deferred()
        rank = self._group.leader
        rank.catch_up()
        links, limit_s = rank.everyone.links, rank.everyone.timeout_s
        for link in links:
            link.send(encode_command(SendSlots(list(slots))), limit_s)
        own = rank.slots.read(slots)
        return [own, *(np.frombuffer(link.receive(limit_s), np.uint8) for link in links)]

    def write(self, slots: Sequence[int], raw: Raw) -> None:
        self._group.run_deferred()
        rank = self._group.leader
        rank.catch_up()
        for link in rank.everyone.links:
            command = WriteSlots(list(slots), raw[link.peer].tobytes())
            link.send(encode_command(command), rank.everyone.timeout_s)
        rank.slots.write(slots, raw[0])

    def _copies(self) -> CopyBlocks:
        """A step evicts block by block, and all of its copies make one command."""
        self._group.deferred = copies = self._group.deferred or CopyBlocks(None, [])
        return copies
