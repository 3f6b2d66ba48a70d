"""The cache of a model that has recurrent layers beside its attention.

A state is a bundle of the pool's blocks. A step reads one for each sequence, and can write the
state after any token to any bundle. So nothing is ever copied: a fork, a prefix hit, a saved
state and a point to roll back to are all a state that is left alone while another is written.
"""

from array import array
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

from shoal.engine.cache.paged_cache import PagedCache, PrefixHit
from shoal.engine.inputs import BlockHash
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.sequence import Sequence
from shoal.engine.scheduling.step import Chunk, ScheduledStep, StateUse

SAVE_INTERVAL = 256  # tokens, and so the most that a request recomputes of a cached prefix
_REPLY_OPENING = 8  # the tokens at a prompt's end that the next turn may lack, such as `<think>`
_DRAFT_STATES = 8  # for one sequence's drafts. A roll-back to a draft without one recomputes.


class HybridCache(PagedCache):
    def __init__(self, capacity: Capacity, prefix_caching: bool = True) -> None:
        super().__init__(capacity, prefix_caching)
        self._state_blocks = capacity.state_blocks
        self._state_name = partial(self._name, len(capacity.groups) - 1)
        self._interval = max(SAVE_INTERVAL, self._size)
        self._sources: dict[Sequence, int | None] = {}  # for the step being planned

    def attach(self, sequence: Sequence, hit: PrefixHit) -> None:
        super().attach(sequence, hit)
        size, prompt_end = self._size, sequence.score_from
        if (state := self._saved_at(sequence, sequence.num_computed)) is not None:
            self.pool.share([state])
            sequence.states[sequence.num_computed] = state
        # Where it leaves an earlier request's tokens, a third is likely to leave them too.
        parting = (hit.num_blocks, hit.num_matched)
        ends = ((prompt_end - _REPLY_OPENING) // size, prompt_end // size)
        sequence.resume_points = tuple(sorted({n * size for n in parting + ends if n > 0}))

    def reserve(self, sequence: Sequence, end: int, leave_free: int = 0) -> bool:
        self._tidy(sequence)
        pool, states, start = self.pool, sequence.states, sequence.num_computed
        source, certain = states.get(start), sequence.num_certain
        needed = [min(end, certain)] if start < certain else []
        if certain < end < len(sequence.token_ids):  # its drafts go on in the next step
            needed.append(end)
        may_overwrite = (
            source is not None and pool.ref_counts[source] == 1 and start != certain and needed
        )
        num_new = len(needed) - bool(may_overwrite)
        if not super().reserve(sequence, end, leave_free + num_new * self._state_blocks):
            return False
        sequence.writable_until, self._sources[sequence] = 0, source
        # A saved state is left for others, unless that would take the pool's last room.
        is_tight = pool.num_free < (len(needed) + 1) * self._state_blocks
        if may_overwrite and (is_tight or not pool.is_named(states[start])):
            pool.withdraw(states[start])
            states[needed.pop()] = states.pop(start)
        for position in needed:
            states[position] = pool.take_bundle(self._state_blocks)
        return True

    def close_step(self, chunks: list[Chunk]) -> ScheduledStep:
        """States that are merely useful get their room last, and at most half of what is left."""
        room = self.pool.num_free // self._state_blocks // 2
        for chunk in chunks:
            states = chunk.sequence.states
            for position in self._useful_positions(chunk) if room else ():
                if room and position not in states:
                    states[position] = self.pool.take_bundle(self._state_blocks)
                    room -= 1
        return replace(super().close_step(chunks), states=[self._use(chunk) for chunk in chunks])

    def settle(self, chunks: list[Chunk]) -> None:
        super().settle(chunks)
        for chunk in chunks:
            self._tidy(chunk.sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        super().fork(parent, child)
        state = parent.states[parent.num_computed]
        self.pool.share([state])
        child.states, child.resume_points = {parent.num_computed: state}, parent.resume_points

    def release(self, sequence: Sequence) -> None:
        self._tidy(sequence)
        self.pool.release(sequence.states.values())
        # They are of use for as long as the KV is, so they grow old with it.
        for position in (*sequence.resume_points, sequence.last_saved):
            if (state := self._saved_at(sequence, position)) is not None:
                self.pool.share([state])
                self.pool.release([state])
        sequence.states, sequence.resume_points, sequence.last_saved = {}, (), 0
        super().release(sequence)

    def _resumable_length(self, hashes: list[BlockHash], length: int) -> int:
        while length and self.pool.find(self._state_name(hashes[length - 1])) is None:
            length -= 1
        return length

    def _useful_positions(self, chunk: Chunk) -> Iterator[int]:
        """Most useful first."""
        sequence, start, end, size = chunk.sequence, chunk.start, chunk.end, self._size
        if end - start == 1 and end in sequence.states:
            return
        drafts = range(end, max(start, sequence.num_certain), -1)
        yield from drafts[:: -(-len(drafts) // _DRAFT_STATES) or 1]
        if not self._prefix_caching:
            return
        # Any step that scores may be the reply's last, with or without its drafts.
        last = range(end - end % size, start, -size)[: bool(chunk.num_scored) + bool(drafts)]
        regular = range(end - end % self._interval, start, -self._interval)
        for position in (*sequence.resume_points, *last, *regular):
            if start < position <= end and self._saved_at(sequence, position) is None:
                yield position

    def _use(self, chunk: Chunk) -> StateUse:
        source = self._sources.pop(chunk.sequence)
        table = array("i") if source is None else self.pool.bundles[source][:]
        writes = []
        for position, state in chunk.sequence.states.items():
            if position > chunk.start:
                writes.append((position - chunk.start, 0 if state == source else len(table)))
                if state != source:
                    table += self.pool.bundles[state]
        return StateUse(table, writes)

    def _tidy(self, sequence: Sequence) -> None:
        """Offer the states that have become final, and give back those that it has left."""
        states, computed = sequence.states, sequence.num_computed
        if len(states) == 1 and computed % self._size and computed in states:
            return
        earliest = min(computed, sequence.num_certain)
        for position in sorted(states):
            if position <= computed and (name := self._name_at(sequence, position)):
                self._save(sequence, position, name)
            if not earliest <= position <= computed:
                is_guess = position not in sequence.resume_points
                self.pool.release([states.pop(position)], as_spares=is_guess)

    def _save(self, sequence: Sequence, position: int, name: Hashable) -> None:
        """Of the states between two intervals only the latest is kept."""
        if position > sequence.last_saved and self.pool.find(name) is None:
            self.pool.publish(sequence.states[position], name)
            if sequence.last_saved % self._interval:
                self.pool.drop_spare(self._name_at(sequence, sequence.last_saved))
            sequence.last_saved = position

    def _saved_at(self, sequence: Sequence, position: int) -> int | None:
        return self.pool.find(self._name_at(sequence, position))

    def _name_at(self, sequence: Sequence, position: int) -> Hashable:
        """None unless the position ends a block whose tokens are final."""
        count, rest = divmod(position, self._size)
        hashes = self.hashes(sequence, count - 1, count) if count and not rest else []
        return self._state_name(hashes[0]) if hashes else None


def cache_for(capacity: Capacity, prefix_caching: bool) -> PagedCache:
    return (HybridCache if capacity.state_blocks else PagedCache)(capacity, prefix_caching)
