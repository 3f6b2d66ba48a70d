"""Decides which tokens each step computes. It knows sequences and blocks, and no model."""

import heapq
import itertools
from bisect import bisect_left, insort
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from shoal.engine.cache.paged_cache import PagedCache, PrefixHit
from shoal.engine.inputs import BlockHash, Inputs
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.policies import SchedulingPolicy
from shoal.engine.scheduling.sequence import Sequence, Ticket
from shoal.engine.scheduling.step import Chunk, ScheduledStep

# A running sequence that has had no token for this many steps goes first, whatever the policy.
PATIENCE_STEPS = 64

_by_rank = attrgetter("rank")


@dataclass(slots=True)
class _Draft:
    """A step while it is being filled."""

    tokens_left: int
    rows_left: int
    chunks: list[Chunk] = field(default_factory=list)
    computing: set[BlockHash] = field(default_factory=set)  # prompt blocks that it works on
    admitting: bool = True


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        policy: SchedulingPolicy | None = None,
        *,
        max_running: int = 256,
        admission_margin: float = 0.0,
        prefix_caching: bool = True,
    ) -> None:
        self.capacity = capacity
        self.cache = PagedCache(capacity, prefix_caching)
        self.running: dict[Sequence, None] = {}  # they hold blocks
        self.waiting: list[Sequence] = []  # by rank
        self.num_running_requests = 0
        self.num_steps = 0
        self.num_preemptions = 0
        self._policy = policy or SchedulingPolicy()
        self._max_running = max_running
        self._margin = int(admission_margin * capacity.num_blocks)
        self._arrivals = itertools.count()
        self._serials = itertools.count()

    def add(
        self,
        ticket: Ticket,
        inputs: Inputs,
        hashes: list[BlockHash] | None = None,  # of its leading blocks, where they are known
    ) -> Sequence:
        """Queue a sequence whose last token is to be scored. It fits `capacity.max_model_len`."""
        if ticket.arrival < 0:
            ticket.arrival, ticket.arrival_step = next(self._arrivals), self.num_steps
            ticket.rank = self._policy.rank(ticket)
        sequence = self._new_sequence(ticket, inputs, len(inputs.token_ids) - 1)
        sequence.hashes += hashes or []
        sequence.expected_hit = self.cache.lookup(sequence).num_blocks * self.capacity.block_size
        insort(self.waiting, sequence, key=_by_rank)
        return sequence

    def fork(self, parent: Sequence) -> Sequence:
        """A twin that shares the parent's blocks until one of the two writes."""
        child = self._new_sequence(parent.ticket, parent.inputs, parent.score_from)
        child.hashes = parent.hashes[:]
        if parent.tables:
            self.cache.fork(parent, child)
            self._start(child)
        else:
            insort(self.waiting, child, key=_by_rank)
        return child

    def remove(self, sequence: Sequence) -> None:
        if sequence.tables:
            self.cache.seal(sequence)
            self._stop(sequence)
        else:
            self._leave_queue(sequence)

    def schedule(self, *, patient: bool = False) -> ScheduledStep:
        """Fill one step. `patient` says that blocks may soon come free without its help."""
        self.num_steps += 1
        draft = _Draft(self.capacity.max_batch_tokens, self.capacity.max_scored_rows)
        running = sorted([each for each in self.running if each.wants_step], key=self._turn)
        queue = list(self.waiting)
        waiting = filter(_wants_step, itertools.takewhile(lambda _: draft.admitting, queue))
        for sequence in heapq.merge(running, waiting, key=self._turn) if queue else running:
            if not draft.tokens_left or not draft.rows_left:
                break
            if sequence.tables:
                self._continue(sequence, draft)
            elif draft.admitting and sequence.last_step != self.num_steps:
                self._admit(sequence, draft)
        if not draft.chunks and not patient:
            self._break_stall(draft)
        return ScheduledStep(draft.chunks, self.cache.take_copies())

    def advance(self, step: ScheduledStep) -> None:
        """Record that the ranks have the step. Whatever they run later will see its KV."""
        size = self.capacity.block_size
        for chunk in step.chunks:
            sequence = chunk.sequence
            sequence.num_computed = chunk.end
            sequence.score_from += chunk.num_scored
            if chunk.end // size > sequence.num_sealed:
                self.cache.seal(sequence)

    def backlog(self) -> int:
        """The blocks that prompts still need, net of the hits seen on arrival."""
        blocks, blocks_for = 0, self.capacity.blocks_for
        for sequence in itertools.chain(self.waiting, self.running):
            if sequence.num_computed < sequence.score_from or not sequence.tables:
                length = len(sequence.token_ids)
                done = sequence.num_computed if sequence.tables else sequence.expected_hit
                attached_len = 0 if sequence.tables else sequence.attached_len
                blocks += blocks_for(length, attached_len) - blocks_for(done)
        return blocks

    def _turn(self, sequence: Sequence) -> tuple[bool, Any, Any]:
        if not sequence.tables:
            return True, self._policy.turn(sequence.ticket.rank, True), sequence.rank
        can_wait = self.num_steps - sequence.last_step <= PATIENCE_STEPS
        prefilling = sequence.num_computed < sequence.score_from
        return can_wait, self._policy.turn(sequence.ticket.rank, prefilling), sequence.rank

    def _continue(self, sequence: Sequence, draft: _Draft, encode: bool = False) -> bool:
        """Give a running sequence its next chunk, taking blocks from its juniors if need be."""
        start, score_from = sequence.num_computed, sequence.score_from
        tokens_left = draft.tokens_left - (sequence.attached_len if encode else 0)
        end = len(sequence.token_ids)
        if end - start > 1:  # there is always room for one token
            end = min(end, start + tokens_left, score_from + draft.rows_left)
        while end > sequence.writable_until and not self.cache.reserve(sequence, end):
            draft.admitting = False
            if not self._preempt_junior(sequence):
                return False
        num_scored = end - score_from if end > score_from else 0
        draft.chunks.append(Chunk(sequence, start, end, num_scored, encode))
        draft.tokens_left = tokens_left - (end - start)
        draft.rows_left -= num_scored
        sequence.last_step = self.num_steps
        if start < score_from:
            size = self.capacity.block_size
            draft.computing.update(self.cache.hashes(sequence, start // size, -(-end // size)))
        return True

    def _admit(self, sequence: Sequence, draft: _Draft) -> None:
        if sequence.attached_len >= draft.tokens_left:  # an attachment cannot be chunked
            draft.admitting = False
            return
        hit = self.cache.lookup(sequence)
        if hit.next_hash in draft.computing:  # it will be a hit once this step has run
            return
        while not self._has_room(sequence, hit):
            if not self._preempt_junior(sequence):
                draft.admitting = False  # those behind must not overtake it for ever
                return
        self._leave_queue(sequence)
        self.cache.attach(sequence, hit)
        self._start(sequence)
        cached_tokens = sequence.num_computed
        if not self._continue(sequence, draft, encode=sequence.attached_len > 0):
            self._requeue(sequence)
        elif sequence.ticket.cached_tokens is None:
            sequence.ticket.cached_tokens = min(cached_tokens, sequence.ticket.prompt_len)

    def _has_room(self, sequence: Sequence, hit: PrefixHit) -> bool:
        if not self.running:
            return True
        margin = 0
        if not sequence.ticket.num_running:
            if self.num_running_requests >= self._max_running:
                return False
            margin = self._margin
        return self.cache.blocks_to_admit(sequence, hit) + margin <= self.cache.pool.num_free

    def _preempt_junior(self, sequence: Sequence) -> bool:
        """Seniors never yield to juniors, so the most senior request always finishes."""
        unplanned = (other for other in self.running if other.last_step != self.num_steps)
        victim = max(unplanned, key=_by_rank, default=None)
        if victim is None or victim.rank <= sequence.rank:
            return False
        self._preempt(victim)
        return True

    def _break_stall(self, draft: _Draft) -> None:
        """Beams and the like wait for each other. If they do not all fit, they take turns."""
        wanting = filter(_wants_step, itertools.chain(self.running, self.waiting))
        first = min(wanting, key=_by_rank, default=None)
        if first is None:
            return
        for victim in sorted(self.running, key=_by_rank, reverse=True):
            if victim is not first and victim.tables:
                victim.ticket.crowded_out_tokens += victim.num_computed
                self._preempt(victim)
                (self._continue if first.tables else self._admit)(first, draft)
                if draft.chunks:
                    return
        (self._continue if first.tables else self._admit)(first, draft)
        if not draft.chunks:
            raise AssertionError("one sequence does not fit the pool, against its Capacity")

    def _preempt(self, sequence: Sequence) -> None:
        self.num_preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._stop(sequence)
        sequence.last_step = self.num_steps  # and so it is not readmitted within this step
        insort(self.waiting, sequence, key=_by_rank)

    def _new_sequence(self, ticket: Ticket, inputs: Inputs, score_from: int) -> Sequence:
        rank = (ticket.rank, ticket.arrival, next(self._serials))
        own, attached_len = replace(inputs, token_ids=inputs.token_ids[:]), len(inputs.attached_ids)
        return Sequence(
            ticket,
            own,
            own.token_ids,
            score_from,
            attached_len,
            rank=rank,
            last_step=self.num_steps,
        )

    def _leave_queue(self, sequence: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, sequence.rank, key=_by_rank)]

    def _start(self, sequence: Sequence) -> None:
        self.running[sequence] = None
        self.num_running_requests += not sequence.ticket.num_running
        sequence.ticket.num_running += 1

    def _stop(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        del self.running[sequence]
        sequence.ticket.num_running -= 1
        self.num_running_requests -= not sequence.ticket.num_running


_wants_step = attrgetter("wants_step")
