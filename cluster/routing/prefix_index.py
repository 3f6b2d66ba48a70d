"""Which replicas hold which cached blocks."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import compress

from shoal.engine.prefix import BlockHash

_DIGITS_TO_FLAGS = bytes.maketrans(b"01", b"\0\1")


class PrefixIndex:
    """Maps each block hash to a bit mask of its holders.

    A hash covers every token before it and pools evict from a prompt's end, so along a prompt the
    mask only shrinks. A match therefore costs a few bisections, however many replicas there are.
    """

    def __init__(self) -> None:
        self._holders: dict[BlockHash, int] = {}
        self._held: dict[str, set[BlockHash]] = {}
        self._slots: list[str] = []  # the replica that each bit stands for; "" when unused

    def __len__(self) -> int:
        return len(self._holders)

    def update(
        self, replica_id: str, added: Sequence[BlockHash], removed: Iterable[BlockHash] = ()
    ) -> None:
        """Apply `removed`, then `added`."""
        bit, holders = self._bit(replica_id), self._holders
        held = self._held[replica_id]
        gone = held.intersection(removed)
        held -= gone
        held.update(added)
        for block_hash in gone:
            if others := holders.pop(block_hash) ^ bit:
                holders[block_hash] = others
        for block_hash in added:
            # Most blocks have one holder, and then share one int.
            if (mask := holders.setdefault(block_hash, bit)) is not bit:
                holders[block_hash] = mask | bit

    def forget(self, replica_id: str) -> None:
        if replica_id in self._held:
            self.update(replica_id, (), self._held[replica_id])
            del self._held[replica_id]
            self._slots[self._slots.index(replica_id)] = ""

    def match(self, hashes: Sequence[BlockHash]) -> dict[str, int]:
        """How many leading blocks each replica holds. Those that hold none are left out."""
        holders = self._holders
        depths: dict[str, int] = {}
        depth, mask = 0, holders.get(hashes[0], 0) if hashes else 0
        while mask:
            depth = self._first_miss(hashes, mask, depth + 1)
            deeper = mask & holders.get(hashes[depth], 0) if depth < len(hashes) else 0
            depths.update(dict.fromkeys(self._members(mask ^ deeper), depth))
            mask = deeper
        return depths

    def _first_miss(self, hashes: Sequence[BlockHash], mask: int, start: int) -> int:
        """The first block that some replica of `mask` lacks."""
        holders = self._holders
        return bisect_left(hashes, True, start, key=lambda h: holders.get(h, 0) & mask != mask)

    def _members(self, mask: int) -> Iterable[str]:
        if mask.bit_count() == 1:
            return (self._slots[mask.bit_length() - 1],)
        return compress(self._slots, f"{mask:b}"[::-1].encode().translate(_DIGITS_TO_FLAGS))

    def _bit(self, replica_id: str) -> int:
        if replica_id not in self._held:
            self._held[replica_id] = set()
            if "" not in self._slots:
                self._slots.append("")
            self._slots[self._slots.index("")] = replica_id
        return 1 << self._slots.index(replica_id)
