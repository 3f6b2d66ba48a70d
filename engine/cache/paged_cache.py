"""Sequences' block tables over one pool: prefix hits, growth, copy-on-write and windows."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from shoal.engine.cache.block_pool import BlockPool
from shoal.engine.cache.kinds import CacheKind, State
from shoal.engine.cache.names import BlockNames
from shoal.engine.inputs import BlockHash, extend_hashes
from shoal.engine.plan import NO_BLOCK, Capacity
from shoal.engine.scheduling.sequence import Sequence
from shoal.engine.scheduling.step import Chunk, ScheduledStep


@dataclass(frozen=True, slots=True)
class PrefixHit:
    num_blocks: int
    tables: list[list[int]]
    next_hash: BlockHash | None  # of the first block that it could have used and did not find
    num_matched: int  # blocks whose KV was found, which without a state there cannot be skipped


class PagedCache:
    def __init__(self, capacity: Capacity, prefix_caching: bool = True) -> None:
        self.pool = BlockPool(capacity.num_blocks)
        self._capacity = capacity
        self._size = capacity.block_size
        self._prefix_caching = prefix_caching
        self._groups = [kind for kind in capacity.groups if not isinstance(kind, State)]
        self._own_groups = [(i, g) for i, g in enumerate(self._groups) if g.follows_tokens]
        self._name = BlockNames(capacity.groups).of
        self._copies: dict[int, int] = {}  # target to source, for the step being planned
        self._held_for_copies: list[int] = []

    def lookup(self, sequence: Sequence) -> PrefixHit:
        """The longest cached prefix that stops short of the positions to be scored."""
        limit = sequence.score_from // self._size
        hashes = self.hashes(sequence, 0, limit)
        found = {
            index: [self.pool.find(self._name(index, block_hash)) for block_hash in hashes]
            for index, _ in self._own_groups
        }
        length = matched = self._usable_length(found, len(hashes))
        while (shorter := self._resumable_length(hashes, length)) < length:
            length = self._usable_length(found, shorter)
        tables: list[list[int]] = [[] for _ in self._groups]
        for index, group in self._own_groups:
            first = self._first_needed(group, length)
            blocks = [block for block in found[index][first:length] if block is not None]
            tables[index] = [NO_BLOCK] * first + blocks
        return PrefixHit(length, tables, hashes[length] if length < len(hashes) else None, matched)

    def blocks_to_admit(self, sequence: Sequence, hit: PrefixHit) -> int:
        """The most free blocks that computing all of its present tokens will use at once."""
        ref_counts = self.pool.ref_counts
        shared = sum(ref_counts[block] > 0 for block in _blocks(hit.tables))
        return self._capacity.blocks_for(len(sequence.token_ids), sequence.attached_len) - shared

    def attach(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Give a waiting sequence its cached prefix. `reserve` adds the rest."""
        self.pool.share(_blocks(hit.tables))
        sequence.tables = [array("i", table) for table in hit.tables]
        sequence.num_sealed = hit.num_blocks
        sequence.num_computed = hit.num_blocks * self._size

    def reserve(self, sequence: Sequence, end: int, leave_free: int = 0) -> bool:
        """Make the positions from `num_computed` to `end` writable, or change nothing."""
        pool, size = self.pool, self._size
        first, num_blocks = sequence.num_computed // size, -(-end // size)
        missing, shared = [], []  # a table for each block to add, and the places of those to copy
        for kind, table in zip(self._groups, sequence.tables, strict=True):
            missing += [table] * (
                -(-kind.num_entries(end, sequence.attached_len) // size) - len(table)
            )
            if kind.follows_tokens and first < len(table):
                written = range(first, min(num_blocks, len(table)))
                shared += [(table, i) for i in written if pool.ref_counts[table[i]] > 1]
        if len(missing) + len(shared) + leave_free > pool.num_free:
            return False
        for table, index in shared:
            source, table[index] = table[index], pool.take()
            self._copies[table[index]] = source
            pool.release([source])
        for table in missing:
            table.append(pool.take())
        sequence.writable_until = num_blocks * size
        return True

    def close_step(self, chunks: list[Chunk]) -> ScheduledStep:
        """The step that computes these chunks, for all of which room has been reserved."""
        copies, self._copies = self._copies, {}
        self.pool.release(self._held_for_copies)
        self._held_for_copies = []
        return ScheduledStep(chunks, [(source, target) for target, source in copies.items()])

    def settle(self, chunks: list[Chunk]) -> None:
        """Take note that the chunks have been computed."""
        for chunk in chunks:
            if chunk.end // self._size > chunk.sequence.num_sealed:
                self.seal(chunk.sequence)

    def seal(self, sequence: Sequence) -> None:
        """Publish the blocks that have become final, and give back those no longer needed."""
        final = min(sequence.num_computed, len(sequence.token_ids) - sequence.num_tentative)
        before, sealed = sequence.num_sealed, final // self._size
        if sealed <= before:
            return
        sequence.num_sealed = sealed
        hashes = self.hashes(sequence, before, sealed)
        for index, group in self._own_groups:
            table = sequence.tables[index]
            for position, block_hash in enumerate(hashes, before):
                self.pool.publish(table[position], self._name(index, block_hash))
            start, stop = self._first_needed(group, before), self._first_needed(group, sealed)
            if start < stop:
                self.pool.release(table[start:stop])
                table[start:stop] = array("i", [NO_BLOCK]) * (stop - start)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self.pool.share(_blocks(parent.tables))
        child.tables = [table[:] for table in parent.tables]
        child.num_sealed, child.num_computed = parent.num_sealed, parent.num_computed
        parent.writable_until = 0

    def release(self, sequence: Sequence) -> None:
        # Tails go first: a block is of no use to the prefix cache without those before it.
        blocks = [b for table in sequence.tables for b in reversed(table) if b != NO_BLOCK]
        if sources := set(self._copies.values()):
            # Freed now, a source could become the target of another copy in the same step.
            self._held_for_copies += [block for block in blocks if block in sources]
            blocks = [block for block in blocks if block not in sources]
        self.pool.release(blocks)
        sequence.tables = []
        sequence.num_sealed = sequence.num_computed = sequence.writable_until = 0

    def hashes(self, sequence: Sequence, start: int, stop: int) -> list[BlockHash]:
        """The hashes of the full, final blocks in a range."""
        if not self._prefix_caching:
            return []
        stop = min(stop, (len(sequence.token_ids) - sequence.num_tentative) // self._size)
        extend_hashes(sequence.hashes, sequence.inputs, self._size, stop)
        return sequence.hashes[start:stop]

    def _first_needed(self, group: CacheKind, num_blocks: int) -> int:
        """The first block that a token after `num_blocks` full ones attends to."""
        return group.first_needed(num_blocks * self._size) // self._size

    def _usable_length(self, found: dict[int, list[int | None]], length: int) -> int:
        """The most blocks, up to `length`, after which every group has those that it needs."""
        while True:
            for index, group in self._own_groups:
                first = self._first_needed(group, length)
                if None in (needed := found[index][first:length]):
                    length = first + needed.index(None)
                    break
            else:
                return length

    def _resumable_length(self, hashes: list[BlockHash], length: int) -> int:
        """The most blocks, up to `length`, after which KV is all that a sequence lacks."""
        return length


def _blocks(tables: list[list[int]] | list["array[int]"]) -> Iterator[int]:
    return (block for table in tables for block in table if block != NO_BLOCK)
