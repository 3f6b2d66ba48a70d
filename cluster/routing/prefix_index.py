"""Which replicas hold which cached blocks."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.engine.inputs import BlockHash


class PrefixIndex:
    """Maps each block hash to a bit mask of its holders, which it knows by their slot numbers.

    A hash covers every token before it and pools evict from a prompt's end, so along a prompt the
    mask only shrinks. A match therefore costs a few bisections, however many replicas there are.
    """

    def __init__(self) -> None:
        self._holders: dict[BlockHash, int] = {}
        self._held: defaultdict[int, set[BlockHash]] = defaultdict(set)

    def update(self, slot: int, added: Sequence[BlockHash], removed: Iterable[BlockHash]) -> None:
        """Apply `removed`, then `added`."""
        bit, holders, held = 1 << slot, self._holders, self._held[slot]
        gone = held.intersection(removed)
        held -= gone
        held.update(added)
        for block_hash in gone:
            if others := holders.pop(block_hash) ^ bit:
                holders[block_hash] = others
        for block_hash in added:
            # Most blocks have one holder, and those of one report then share one int.
            if (mask := holders.setdefault(block_hash, bit)) is not bit:
                holders[block_hash] = mask | bit

    def forget(self, slot: int) -> None:
        self.update(slot, (), self._held[slot])

    def match(self, hashes: Sequence[BlockHash], num_slots: int) -> NDArray[np.int64]:
        """How many leading blocks each slot's replica holds."""
        holders = self._holders
        depths = np.zeros(num_slots, np.int64)
        depth, mask = 0, holders.get(hashes[0], 0) if hashes else 0
        while mask:
            depth = self._first_miss(hashes, mask, depth + 1)
            bits = np.frombuffer(mask.to_bytes(num_slots // 8 + 1, "little"), np.uint8)
            depths[np.unpackbits(bits, count=num_slots, bitorder="little").view(bool)] = depth
            mask &= holders.get(hashes[depth], 0) if depth < len(hashes) else 0
        return depths

    def _first_miss(self, hashes: Sequence[BlockHash], mask: int, start: int) -> int:
        """The first block that some replica of `mask` lacks."""
        holders = self._holders
        return bisect_left(hashes, True, start, key=lambda h: holders.get(h, 0) & mask != mask)
