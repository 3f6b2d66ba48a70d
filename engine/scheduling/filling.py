"""One step while it is being filled, in the order of one tenant's sequences."""

import itertools
from collections.abc import Iterable
from functools import cached_property

from shoal.engine.cache.paged_cache import PrefixHit
from shoal.engine.inputs import BlockHash
from shoal.engine.scheduling.restoring import NO_TIERS
from shoal.engine.scheduling.roster import Roster, wants_step
from shoal.engine.scheduling.sequence import Sequence, Ticket, by_rank
from shoal.engine.scheduling.smoothing import UNBOUNDED, StepBudget, is_stream
from shoal.engine.scheduling.step import Chunk


class Filling:
    def __init__(self, roster: Roster) -> None:
        self._roster, self._accounts = roster, roster.accounts
        self._capacity, self._cache = roster.capacity, roster.cache
        self._tiers = roster.tiers
        self.tokens_left = roster.capacity.max_batch_tokens
        self.rows_left = roster.capacity.max_scored_rows
        self.chunks: list[Chunk] = []
        self.computing: set[BlockHash] = set()  # prompt blocks that it works on
        self.admitting = True

    @property
    def is_full(self) -> bool:
        return not self.tokens_left or not self.rows_left

    @cached_property
    def _budget(self) -> StepBudget:
        return self._roster.step_budget()

    def fill(self, wanting: Iterable[Sequence]) -> None:
        step, chunks = self._roster.num_steps, self.chunks
        for sequence in wanting:
            if not self.tokens_left or not self.rows_left:
                break
            start, end = sequence.num_computed, len(sequence.token_ids)
            if start + 1 == end <= sequence.writable_until:  # most decodes need no new block
                chunks.append(Chunk(sequence, start, end, 1, False))
                self.tokens_left -= 1
                self.rows_left -= 1
                sequence.last_step = step
            elif sequence.tables:
                self._continue(sequence)
            elif self.admitting and sequence.last_step != step:
                self._admit(sequence)

    def break_stall(self) -> None:
        """Beams and the like wait for each other. If they do not all fit, they take turns."""
        wanting = filter(wants_step, itertools.chain(self._roster.running, self._roster.waiting))
        first = min(filter(self._has_features, wanting), key=by_rank, default=None)
        if first is None:
            return
        self._tiers, self._budget = NO_TIERS, UNBOUNDED  # this step must run something
        for victim in sorted(self._roster.running, key=by_rank, reverse=True):
            if victim is not first and victim.tables:
                victim.ticket.crowded_out_tokens += victim.num_computed
                self._roster.preempt(victim)
                self._insist_on(first)
                if self.chunks:
                    return
        self._insist_on(first)
        if not self.chunks and self._has_features(first):
            raise AssertionError("one sequence does not fit the pool, against its Capacity")

    def _has_features(self, sequence: Sequence) -> bool:
        if not sequence.inputs.images:
            return True
        if not sequence.tables:
            self._roster.look_up(sequence)
        return self._roster.images.has_next(sequence)

    def _insist_on(self, sequence: Sequence) -> None:
        (self._continue if sequence.tables else self._admit)(sequence)

    def _continue(self, sequence: Sequence, encode: bool = False) -> bool:
        """Give a running sequence its next chunk, taking blocks from its juniors if need be."""
        start, score_from = sequence.num_computed, sequence.score_from
        tokens_left = self.tokens_left - (sequence.attached_len if encode else 0)
        end = len(sequence.token_ids)
        if end - start > 1:  # there is always room for one token
            end = min(end, start + tokens_left, score_from + self.rows_left)
        budget = UNBOUNDED if is_stream(sequence) else self._budget
        if (end := budget.reach(sequence, start, end)) == start:
            return False
        images = sequence.inputs.images
        if images and (end := self._roster.images.reach(sequence, start, end)) == start:
            self.admitting &= not self._has_features(sequence)  # then it lacks room in the step
            return False
        while end > sequence.writable_until and not self._cache.reserve(sequence, end):
            self.admitting = False
            if not self._preempt_junior(sequence):
                return False
        if images and end < images[-1].stop:  # an image's lone token must not pass for a decode
            sequence.writable_until = 0
        num_scored = end - score_from if end > score_from else 0
        self.chunks.append(Chunk(sequence, start, end, num_scored, encode))
        self.tokens_left = tokens_left - (end - start)
        self.rows_left -= num_scored
        budget.spend(start, end, sequence.attached_len if encode else 0)
        sequence.last_step = self._roster.num_steps
        if start < score_from:
            size = self._capacity.block_size
            self.computing.update(self._cache.hashes(sequence, start // size, -(-end // size)))
        return True

    def _admit(self, sequence: Sequence) -> None:
        num_tokens = self._capacity.max_batch_tokens - self.tokens_left
        has_enough = self._budget.is_spent or 0 < self._capacity.text_tokens <= num_tokens
        if has_enough or sequence.attached_len >= self.tokens_left:  # attachments are never cut
            self.admitting = False
            return
        ticket = sequence.ticket
        hit = self._roster.look_up(sequence)
        if self._is_on_its_way(sequence, hit):
            return  # it will be a hit once that has run
        if self._tiers.is_loading(sequence, hit):
            return
        if sequence.inputs.images and not self._roster.images.has_next(sequence):
            return  # others may pass while that is encoded
        while self._is_too_wide(ticket) or not self._has_room(sequence, hit):
            if not self._preempt_junior(sequence):
                self.admitting = False  # those behind must not overtake it for ever
                return
            hit = self._roster.look_up(sequence)  # a victim may drop the state that it went on from
        if self._tiers.is_restoring(sequence, hit):
            self.admitting = False
            return
        self._roster.leave_queue(sequence)
        self._cache.attach(sequence, hit)
        self._roster.start(sequence)
        cached_tokens = sequence.num_computed
        if not self._continue(sequence, encode=sequence.attached_len > 0):
            self._roster.requeue(sequence)
        elif sequence.ticket.cached_tokens is None:
            sequence.ticket.cached_tokens = min(cached_tokens, sequence.ticket.prompt_len)

    def _is_on_its_way(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether another prompt will compute its next block."""
        return hit.next_hash in self.computing

    def _is_too_wide(self, ticket: Ticket) -> bool:
        return bool(self._roster.running) and not (
            ticket.num_running or self._accounts.admits_width(ticket)
        )

    def _has_room(self, sequence: Sequence, hit: PrefixHit) -> bool:
        if not self._roster.running:
            return True
        if self._roster.lacks_place(sequence.ticket):
            return False
        kept = self._promised_blocks() + (0 if sequence.ticket.num_running else self._roster.margin)
        return self._cache.blocks_to_admit(sequence, hit) + kept <= self._cache.pool.num_free

    def _promised_blocks(self) -> int:
        """For prompts that have started, and come later in this step. In one order, none do."""
        return 0

    def _preempt_junior(self, sequence: Sequence) -> bool:
        victim = self._accounts.victim(sequence, self._roster.running, self._roster.num_steps)
        if victim is not None:
            self._roster.preempt(victim)
        return victim is not None
