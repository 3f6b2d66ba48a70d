"""A small model that drafts for a large one, on an engine and a block pool of its own.

Its prefix cache carries each request's KV from one round to the next, so it keeps no other state.
"""

import math
from functools import partial
from typing import NamedTuple

from shoal.engine.decoding.generation import Generation
from shoal.engine.engine import Engine
from shoal.engine.runner import Runner
from shoal.engine.sampling.pipeline import History, Pipeline
from shoal.engine.sampling.processors import common_filter
from shoal.engine.scheduler import Scheduler
from shoal.engine.sequence import Sequence, Ticket
from shoal.engine.tasks import Draw, Job, Pick, Score, Steps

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

    def propose(self, proposals: list[Proposal]) -> list[list[int]]:
        """Draft for all of them in one batch. A context too long for the assistant gets none."""
        capacity = self._engine.scheduler.capacity
        drafts: list[list[int]] = [[] for _ in proposals]
        for index, (proposal, draft) in enumerate(zip(proposals, drafts, strict=True)):
            sequence = proposal.sequence
            count = min(proposal.num_tokens, capacity.max_model_len - len(sequence.token_ids))
            known = max(sequence.token_ids + sequence.source_ids) < self._vocab_size
            if known and count > 0 and len(sequence.source_ids) <= capacity.max_source_len:
                salt = sequence.ticket.cache_salt
                ticket = Ticket(len(sequence.token_ids), count, cache_salt=salt)
                self._engine.add(Job(str(index), ticket, partial(_draft, proposal, draft)))
        for _ in range(_PREFILL_STEPS):
            self._engine.step()
        for index, draft in enumerate(drafts):
            if not draft:  # what it has computed stays in the prefix cache
                self._engine.cancel(str(index))
        while self._engine.busy:
            self._engine.step()
        return drafts


def _draft(proposal: Proposal, draft: list[int], job: Job) -> Steps[None]:
    generation, options = proposal.generation, proposal.generation.options
    threshold = options.assistant_confidence_threshold
    threshold = _DEFAULT_CONFIDENCE if threshold is None else threshold
    pipeline = Pipeline(History([]), filter=common_filter(options), logprobs=0)
    sequence = job.add(proposal.sequence.token_ids, proposal.sequence.source_ids)
    while len(draft) < job.ticket.max_new_tokens:
        (rows,) = yield Score([sequence])
        # With the model's own random number, similar distributions give the same token.
        uniform = generation.uniform(proposal.choice, proposal.position + len(draft))
        pick: Pick = yield Draw(rows, pipeline, uniform, rows)
        if pick.token_id >= generation.vocab_size:
            return
        draft.append(pick.token_id)
        unsure = pick.logprob is not None and math.exp(pick.logprob.logprob) < threshold
        if unsure or pick.token_id in generation.stop_ids:
            return
        sequence.append(pick.token_id)
