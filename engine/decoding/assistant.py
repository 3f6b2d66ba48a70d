"""A small model that drafts for a large one, on an engine and a block pool of its own.

Its prefix cache carries each request's KV from one round to the next, so it keeps no other state.
"""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from shoal.engine.decoding.generation import Generation
from shoal.engine.decoding.tasks import Decode, Hold, Job, Pick, Steps
from shoal.engine.engine import Engine
from shoal.engine.messages import Failure
from shoal.engine.runner import Runner
from shoal.engine.sampling.history import History
from shoal.engine.sampling.pipeline import Pipeline
from shoal.engine.sampling.processors import common_filter
from shoal.engine.sampling.sampler import DEVICE_FAULTS
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Sequence, Ticket

logger = logging.getLogger("shoal")

_MAX_LOGGED = 32  # different faults, each of them once
_DEFAULT_CONFIDENCE = 0.4  # transformers'
# Every stream waits for the assistant, so it reads a long prompt over several rounds.
_PREFILL_STEPS = 2


class Proposal(NamedTuple):
    generation: Generation
    sequence: Sequence
    choice: int
    position: int
    num_tokens: int


class Assistant:
    def __init__(self, runner: Runner) -> None:
        self._engine = Engine(runner, Scheduler(runner.capacity))
        self._vocab_size = runner.vocab_size  # models that share a tokenizer may pad it unequally
        self._logged: set[str] = set()

    def propose(self, proposals: list[Proposal]) -> list[list[int] | str]:
        """Draft for all of them in one batch. In place of a draft stands why there is none."""
        drafts: list[list[int]] = [[] for _ in proposals]
        faults = {}
        for index, (proposal, draft) in enumerate(zip(proposals, drafts, strict=True)):
            if fault := self._start(str(index), proposal, draft):
                faults[str(index)] = fault
        try:
            faults |= self._run(drafts)
        except DEVICE_FAULTS:
            raise
        except Exception as error:
            for job_id in list(self._engine.jobs):
                self._engine.cancel(job_id)
            return [f"it raised {error!r:.300}"] * len(proposals)
        return [faults.get(str(index), draft) for index, draft in enumerate(drafts)]

    def report(self, job: Job, fault: str) -> None:
        """The request still gets the same answer, so the fault is only counted and logged."""
        job.num_failed_drafts += 1
        if fault not in self._logged and len(self._logged) < _MAX_LOGGED:
            self._logged.add(fault)
            logger.warning("a request goes on without its assistant_model: %s", fault)

    def _run(self, drafts: list[list[int]]) -> dict[str, str]:
        """Fill the drafts, and return the fault of each job that fails."""
        events = [event for _ in range(_PREFILL_STEPS) for event in self._engine.step()]
        for index, draft in enumerate(drafts):
            if not draft:  # what it has computed stays in the prefix cache
                self._engine.cancel(str(index))
        while self._engine.busy:
            events += self._engine.step()
        return {event.request_id: event.message for event in events if isinstance(event, Failure)}

    def _start(self, job_id: str, proposal: Proposal, draft: list[int]) -> str | None:
        capacity, sequence = self._engine.scheduler.capacity, proposal.sequence
        room = capacity.max_model_len - len(sequence.token_ids)
        if room <= 0 or sequence.attached_len > capacity.max_attached_len:
            return f"the context is too long for it; it takes {capacity.max_model_len} tokens"
        if max(sequence.token_ids + sequence.inputs.attached_ids) >= self._vocab_size:
            return f"the context has a token outside its vocabulary of {self._vocab_size}"
        if count := min(proposal.num_tokens, room):
            ticket = Ticket(len(sequence.token_ids), count)
            self._engine.add(Job(job_id, ticket, partial(_draft, proposal, draft)))
        return None


def _draft(proposal: Proposal, draft: list[int], job: Job) -> Steps[None]:
    generation, options = proposal.generation, proposal.generation.options
    threshold = options.assistant_confidence_threshold
    threshold = _DEFAULT_CONFIDENCE if threshold is None else threshold
    pipeline = Pipeline(History([]), filter=common_filter(options), logprobs=0)
    sequence = job.add(replace(proposal.sequence.inputs, images=(), adapter=None))
    while len(draft) < job.ticket.max_new_tokens:
        # With the model's own random number, similar distributions give the same token.
        uniform = generation.uniform(proposal.choice, proposal.position + len(draft))
        is_last = len(draft) + 1 == job.ticket.max_new_tokens
        pick: Pick = yield Decode(
            sequence, pipeline, uniform, Hold.ALWAYS if is_last else [sequence]
        )
        if pick.token_id >= generation.vocab_size:
            return
        draft.append(pick.token_id)
        unsure = pick.logprob is not None and math.exp(pick.logprob.logprob) < threshold
        if unsure or pick.token_id in generation.stop_ids:
            return
        sequence.append(pick.token_id)
