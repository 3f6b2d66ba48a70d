"""Decides which tokens each step computes. It knows sequences and blocks, and no model."""

import heapq
import itertools
from bisect import bisect
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shoal.engine.cache.hybrid_cache import cache_for
from shoal.engine.inputs import BlockHash, Inputs
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.fair_filling import FairFilling
from shoal.engine.scheduling.filling import Filling
from shoal.engine.scheduling.image_plan import image_arrays
from shoal.engine.scheduling.image_queue import ImageEncoder
from shoal.engine.scheduling.pacing import Pacing
from shoal.engine.scheduling.policies import SchedulingPolicy
from shoal.engine.scheduling.roster import Roster, wants_step
from shoal.engine.scheduling.sequence import Sequence, Ticket
from shoal.engine.scheduling.step import ScheduledStep

# A running sequence that has had no token for this many steps goes first, whatever the policy.
PATIENCE_STEPS = 64


class Scheduler(Roster):
    def __init__(
        self,
        capacity: Capacity,
        policy: SchedulingPolicy | None = None,
        *,
        max_running: int = 256,
        admission_margin: float = 0.0,
        prefix_caching: bool = True,
        image_encoder: ImageEncoder | None = None,
        stages: int = 1,
    ) -> None:
        cache = cache_for(capacity, prefix_caching)
        super().__init__(capacity, cache, max_running, admission_margin, image_encoder)
        self._policy = policy or SchedulingPolicy()
        self.pacing = Pacing(self, stages)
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
        self.accounts.join(ticket, is_prompt=True)
        sequence = self._new_sequence(ticket, inputs, len(inputs.token_ids) - 1)
        sequence.hashes += hashes or []
        self.look_up(sequence)
        self.join_queue(sequence)
        return sequence

    def fork(self, parent: Sequence) -> Sequence:
        """A twin that shares the parent's blocks until one of the two writes."""
        self.accounts.join(parent.ticket, is_prompt=False)
        child = self._new_sequence(parent.ticket, parent.inputs, parent.score_from)
        child.hashes = parent.hashes[:]
        if parent.tables:
            self.cache.fork(parent, child)
            self.start(child)
        else:
            self.join_queue(child)
        return child

    def remove(self, sequence: Sequence) -> None:
        if sequence.tables:
            self.cache.seal(sequence)
            self.stop(sequence)
        else:
            self.leave_queue(sequence)
        self.accounts.leave(sequence.ticket)
        self.images.leave(sequence)

    def schedule(self, *, patient: bool = False) -> ScheduledStep:
        """Fill one step. `patient` says that blocks may soon come free without its help."""
        self.num_steps += 1
        self.tiers.begin_step()
        filling = (FairFilling if self.accounts.are_several else Filling)(self)
        filling.fill(self._in_turn(filling))
        if not (filling.chunks or patient or self.tiers.is_busy or self._awaits_encoder()):
            filling.break_stall()
        step = self.cache.close_step(filling.chunks)
        self.tiers.end_step(is_idle=not step.chunks)
        if self.images.sequences:
            step = replace(step, image_arrays=image_arrays(step.chunks, self.images.features))
            self.images.choose(self.look_up, is_idle=not step.chunks)
        return step

    def advance(self, step: ScheduledStep) -> None:
        """Record that the ranks have the step. Whatever they run later will see its KV."""
        for chunk in step.chunks:
            sequence = chunk.sequence
            sequence.num_computed = chunk.end
            sequence.score_from += chunk.num_scored
        self.accounts.charge(step.chunks)
        self.cache.settle(step.chunks)

    @property
    def has_work(self) -> bool:
        return any(map(wants_step, itertools.chain(self.running, self.waiting)))

    def backlog(self) -> int:
        """The blocks that prompts still need, net of the hits last seen."""
        blocks, blocks_for = 0, self.capacity.blocks_for
        prefills = [each for each in self.running if each.num_computed < each.score_from]
        for sequence in itertools.chain(self.waiting, prefills):
            length = len(sequence.token_ids)
            done = sequence.num_computed if sequence.tables else sequence.expected_hit
            attached_len = 0 if sequence.tables else sequence.attached_len
            blocks += blocks_for(length, attached_len) - blocks_for(done)
            blocks += 0 if sequence.tables else self.capacity.state_blocks
        return blocks

    def _awaits_encoder(self) -> bool:
        self.images.choose(self.look_up, is_idle=True)
        return self.images.is_encoding

    def _in_turn(self, filling: Filling) -> Iterable[Sequence]:
        running = [each for each in self.running if each.score_from < len(each.token_ids)]
        running.sort(key=self._turn)
        running = self.pacing.trim(filling, running)
        if not (queue := list(self.waiting)):
            return running
        waiting = filter(wants_step, itertools.takewhile(lambda _: filling.admitting, queue))
        ahead = bisect(running, self._turn(queue[0]), key=self._turn)
        return itertools.chain(
            running[:ahead], heapq.merge(running[ahead:], waiting, key=self._turn)
        )

    def _turn(self, sequence: Sequence) -> tuple[bool, Any, Any]:
        if not sequence.tables:
            return True, self._policy.turn(sequence.ticket.rank, True), sequence.rank
        can_wait = self.num_steps - sequence.last_step <= PATIENCE_STEPS
        prefilling = sequence.num_computed < sequence.score_from
        if can_wait and not prefilling:
            return sequence.usual_turn
        return can_wait, self._policy.turn(sequence.ticket.rank, prefilling), sequence.rank

    def _new_sequence(self, ticket: Ticket, inputs: Inputs, score_from: int) -> Sequence:
        rank = (ticket.rank, ticket.arrival, next(self._serials))
        own, attached_len = replace(inputs, token_ids=inputs.token_ids[:]), len(inputs.attached_ids)
        sequence = Sequence(
            ticket,
            own,
            own.token_ids,
            score_from,
            attached_len,
            rank=rank,
            usual_turn=(True, self._policy.turn(ticket.rank, False), rank),
            last_step=self.num_steps,
        )
        self.images.join(sequence)
        return sequence
