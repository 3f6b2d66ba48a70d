"""Decides which tokens each step computes. It knows sequences and blocks, and no model."""

import heapq
import itertools
from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from shoal.engine.cache.hybrid_cache import cache_for
from shoal.engine.cache.paged_cache import PrefixHit
from shoal.engine.inputs import BlockHash, Inputs
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.fairness import Accounts
from shoal.engine.scheduling.policies import SchedulingPolicy
from shoal.engine.scheduling.sequence import Account, Sequence, Ticket
from shoal.engine.scheduling.step import Chunk, ScheduledStep
from shoal.engine.scheduling.turns import Backlog, deal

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
    held_up: set[Account] = field(default_factory=set)  # by a request with too many sequences
    prefills: list[Sequence] = field(default_factory=list)  # part-way through, if tenants compete

    @property
    def is_full(self) -> bool:
        return not self.tokens_left or not self.rows_left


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
        self.cache = cache_for(capacity, prefix_caching)
        self.running: dict[Sequence, None] = {}  # they hold blocks
        self.waiting: list[Sequence] = []  # by rank
        self.num_running_requests = 0
        self.num_steps = 0
        self.num_preemptions = 0
        self._policy = policy or SchedulingPolicy()
        self._max_running = max_running
        self._margin = int(admission_margin * capacity.num_blocks)
        size = capacity.block_size
        self._accounts = Accounts(
            max_running, capacity.num_blocks * size, capacity.state_blocks * size
        )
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
        self._accounts.join(ticket, is_prompt=True)
        sequence = self._new_sequence(ticket, inputs, len(inputs.token_ids) - 1)
        sequence.hashes += hashes or []
        self._look_up(sequence)
        insort(self.waiting, sequence, key=_by_rank)
        return sequence

    def fork(self, parent: Sequence) -> Sequence:
        """A twin that shares the parent's blocks until one of the two writes."""
        self._accounts.join(parent.ticket, is_prompt=False)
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
        self._accounts.leave(sequence.ticket)

    def schedule(self, *, patient: bool = False) -> ScheduledStep:
        """Fill one step. `patient` says that blocks may soon come free without its help."""
        self.num_steps += 1
        draft = _Draft(self.capacity.max_batch_tokens, self.capacity.max_scored_rows)
        running = sorted([each for each in self.running if each.wants_step], key=self._turn)
        queue = list(self.waiting)
        waiting = filter(_wants_step, itertools.takewhile(lambda _: draft.admitting, queue))
        wanting = heapq.merge(running, waiting, key=self._turn) if queue else running
        (self._fill_fairly if self._accounts.are_several else self._fill)(wanting, draft)
        if not draft.chunks and not patient:
            self._break_stall(draft)
        return self.cache.close_step(draft.chunks)

    def advance(self, step: ScheduledStep) -> None:
        """Record that the ranks have the step. Whatever they run later will see its KV."""
        for chunk in step.chunks:
            sequence = chunk.sequence
            sequence.num_computed = chunk.end
            sequence.score_from += chunk.num_scored
            self._accounts.charge(sequence.ticket.account, chunk.end - chunk.start)
        self.cache.settle(step.chunks)

    def backlog(self) -> int:
        """The blocks that prompts still need, net of the hits last seen."""
        blocks, blocks_for = 0, self.capacity.blocks_for
        for sequence in itertools.chain(self.waiting, self.running):
            if sequence.is_prefilling:
                length = len(sequence.token_ids)
                done = sequence.num_computed if sequence.tables else sequence.expected_hit
                attached_len = 0 if sequence.tables else sequence.attached_len
                blocks += blocks_for(length, attached_len) - blocks_for(done)
                blocks += 0 if sequence.tables else self.capacity.state_blocks
        return blocks

    def _fill(self, sequences: Iterable[Sequence], draft: _Draft) -> None:
        for sequence in sequences:
            if draft.is_full:
                break
            if sequence.tables:
                self._continue(sequence, draft)
            elif draft.admitting and sequence.last_step != self.num_steps:
                self._admit(sequence, draft)

    def _fill_fairly(self, wanting: Iterable[Sequence], draft: _Draft) -> None:
        decodes, backlogs = deal(wanting, draft.tokens_left)
        self._accounts.note_backlogs(backlog.account for backlog in backlogs)
        upcoming = iter(decodes)
        draft.prefills = [each for each in self.running if each.is_prefilling] if backlogs else []
        may_start = (b for b in backlogs if not self._is_too_wide(b.sequences[0].ticket))
        if neediest := next(may_start, None):
            self._make_room(neediest.sequences[0], draft)
            # However many decodes there are, they leave the neediest prompt room to start.
            tokens = min(neediest.num_tokens, draft.tokens_left // 2)
            rows = min(1, draft.rows_left // 2)
            draft.tokens_left, draft.rows_left = draft.tokens_left - tokens, draft.rows_left - rows
            while not draft.is_full and (decode := next(upcoming, None)):
                self._fill([decode], draft)
            draft.tokens_left, draft.rows_left = draft.tokens_left + tokens, draft.rows_left + rows
            self._fill_backlogs(backlogs, draft)
        self._fill(upcoming, draft)
        if not neediest:  # they may still have running sequences behind their first
            self._fill_backlogs(backlogs, draft)

    def _fill_backlogs(self, backlogs: list[Backlog], draft: _Draft) -> None:
        has_first_token = False
        for _, sequences, num_tokens in backlogs:
            if draft.is_full:
                break
            if has_first_token and draft.admitting:
                # That token does not wait for another tenant's prompts, unless they end too.
                if not (first := sequences[0]).tables:
                    num_tokens -= first.num_uncomputed
                    self._look_up(first)
                    num_tokens += first.num_uncomputed
                draft.admitting = num_tokens <= draft.tokens_left
            if has_first_token and num_tokens > draft.tokens_left:
                sequences = [each for each in sequences if not each.is_prefilling]
            planned = len(draft.chunks)
            self._fill(sequences, draft)
            has_first_token |= any(chunk.num_scored for chunk in draft.chunks[planned:])

    def _make_room(self, needy: Sequence, draft: _Draft) -> None:
        """Before anything is planned, take the place or blocks that `needy` lacks from a flood."""
        if needy.tables:
            return
        while not self._has_room(needy, self._look_up(needy), draft):
            victim = self._accounts.overdrawn(
                needy, self.running, self.num_steps, frees_request=self._lacks_place(needy.ticket)
            )
            if victim is None:
                return
            self._preempt(victim)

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
        ticket = sequence.ticket
        if self._accounts.are_several and self._must_wait_for_width(ticket, draft):
            draft.held_up.add(ticket.account)
            return
        hit = self._look_up(sequence)
        if hit.next_hash in draft.computing or self._is_on_its_way(sequence, hit, draft):
            return  # it will be a hit once that has run
        while self._is_too_wide(ticket) or not self._has_room(sequence, hit, draft):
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

    def _look_up(self, sequence: Sequence) -> PrefixHit:
        hit = self.cache.lookup(sequence)
        sequence.expected_hit = hit.num_blocks * self.capacity.block_size
        return hit

    def _is_on_its_way(self, sequence: Sequence, hit: PrefixHit, draft: _Draft) -> bool:
        """Whether another call's prompt, whose turn may be later, will compute its next block."""
        index = hit.num_blocks
        return any(
            other.tables
            and other.ticket.account is not sequence.ticket.account
            and other.num_computed // self.capacity.block_size <= index
            and self.cache.hashes(other, index, index + 1) == [hit.next_hash]
            for other in draft.prefills
        )

    def _lacks_place(self, ticket: Ticket) -> bool:
        return not ticket.num_running and self.num_running_requests >= self._max_running

    def _must_wait_for_width(self, ticket: Ticket, draft: _Draft) -> bool:
        """Only another tenant's modest request overtakes one that waits for room for its width."""
        if ticket.num_running:
            return False
        if ticket.account in draft.held_up or self._is_too_wide(ticket):
            return True
        return bool(draft.held_up) and ticket.width > 1 and not self._accounts.is_modest(ticket)

    def _is_too_wide(self, ticket: Ticket) -> bool:
        return bool(self.running) and not (
            ticket.num_running or self._accounts.admits_width(ticket)
        )

    def _has_room(self, sequence: Sequence, hit: PrefixHit, draft: _Draft) -> bool:
        if not self.running:
            return True
        if self._lacks_place(sequence.ticket):
            return False
        kept = 0 if sequence.ticket.num_running else self._margin
        blocks_for = self.capacity.blocks_for
        for other in draft.prefills:
            if other.tables:  # it was admitted on the promise of these
                kept += blocks_for(len(other.token_ids)) - blocks_for(other.num_computed)
        return self.cache.blocks_to_admit(sequence, hit) + kept <= self.cache.pool.num_free

    def _preempt_junior(self, sequence: Sequence) -> bool:
        victim = self._accounts.victim(sequence, self.running, self.num_steps)
        if victim is not None:
            self._preempt(victim)
        return victim is not None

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
                draft.held_up.clear()
                (self._continue if first.tables else self._admit)(first, draft)
                if draft.chunks:
                    return
        draft.held_up.clear()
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
        if not sequence.ticket.num_running:
            self.num_running_requests += 1
            self._accounts.note_running(sequence.ticket, 1)
        sequence.ticket.num_running += 1

    def _stop(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        del self.running[sequence]
        sequence.ticket.num_running -= 1
        if not sequence.ticket.num_running:
            self.num_running_requests -= 1
            self._accounts.note_running(sequence.ticket, -1)


_wants_step = attrgetter("wants_step")
