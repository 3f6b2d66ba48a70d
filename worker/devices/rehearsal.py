"""The largest steps that the scheduler may ask for, run at start-up to see what they take."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np
from torch import Tensor

from shoal.engine.plan import Capacity, StepPlan, ints
from shoal.engine.sampling.edits import mask_bytes
from shoal.engine.sampling.ops import Filter, SamplingOps
from shoal.worker.devices.executor import Executor, LoadedRank
from shoal.worker.models.pipeline_stage import StageModel

_TOP_KS = (0, 50)


def rehearse(rank: LoadedRank) -> None:
    """Run and sample the largest steps. That also compiles every kernel that they use."""
    plans = [*largest_plans(rank.capacity, rank.blueprint.vocab_size)]
    if rank.blueprint.tower and not rank.model.role:
        plans.append(_as_images(plans[0]))
    for plan in plans:
        logits = run_alone(rank, plan)
        if logits is not None and rank.collective.rank == 0 and rank.blueprint.generates:
            scores, _logprobs = logits.clone(), logits.log_softmax(1)
            _sample(rank.kernels.sampling_ops, scores)


def run_alone(rank: LoadedRank, plan: StepPlan) -> Tensor | None:
    """Plainly. A pipeline's first stage makes up the states that the last would give back."""
    logits = Executor(rank)(plan)
    if not isinstance(model := rank.model, StageModel):
        return logits
    return model.project(model.returning(plan).fill_(1)) if model.is_first else None


def _sample(ops: SamplingOps, scores: Tensor) -> None:
    """A kernel may be compiled apart for a lone row, and for one that starts at an odd address."""
    width = mask_bytes(scores.shape[1])
    for rows in filter(len, (scores, scores[:1], scores[1:2])):
        count = len(rows)
        ops.keep_allowed(rows, range(count), np.full((count, width), 255, np.uint8))
        ops.argmax(rows)
        for top_k in _TOP_KS if count > 1 else (*_TOP_KS, scores.shape[1] - 1):
            ops.warp(rows, [Filter(0.9, top_k, 0.9, 0.01)] * count)
        ops.draw(rows, [0.5] * count)


def largest_plans(capacity: Capacity, vocab_size: int) -> Iterator[StepPlan]:
    """Every table names only block 0, so a pool of one block will do."""
    yield _plan(capacity, vocab_size, min(capacity.max_attached_len, 1))
    if capacity.max_attached_len > 1:
        yield _plan(capacity, vocab_size, capacity.max_attached_len)
    if capacity.text_tokens:
        yield _of_texts(capacity, vocab_size)


def _of_texts(capacity: Capacity, vocab_size: int) -> StepPlan:
    """A step that is all attachments, each with the one token that stands for it."""
    longest = capacity.max_attached_len
    starts = range(0, capacity.max_batch_tokens - 1, longest + 1)
    lengths = [min(longest, capacity.max_batch_tokens - 1 - start) for start in starts]
    zeros = np.zeros(len(lengths), np.int32)
    return replace(
        _plan(capacity, vocab_size, longest),
        token_ids=zeros,
        positions=zeros,
        query_starts=ints(range(len(lengths) + 1)),
        context_lens=zeros + 1,
        table_starts=np.zeros((len(capacity.groups), len(lengths)), np.int32),
        scored_rows=ints(range(len(lengths))),
        attached_lens=ints(lengths),
        attached_starts=ints([0, *accumulate(lengths)]),
        attached_ids=ints(np.arange(sum(lengths)) % vocab_size),
    )


def _plan(capacity: Capacity, vocab_size: int, attached_len: int) -> StepPlan:
    """One decode, which also encodes an attachment, beside prompts as long as they can be.

    The decode has the longest context, as attention's working memory grows with that.
    """
    tokens, longest = capacity.max_batch_tokens - attached_len, capacity.max_model_len
    lengths = [1, *(min(longest, tokens - start) for start in range(1, tokens, longest))]
    sequences, table_len = len(lengths), max(longest, attached_len) // capacity.block_size + 1
    return StepPlan(
        token_ids=ints(np.arange(tokens) % vocab_size),
        positions=ints(np.concatenate([[longest - 1], *map(np.arange, lengths[1:])])),
        query_starts=ints([0, *accumulate(lengths)]),
        context_lens=ints([longest, *lengths[1:]]),
        block_ids=np.zeros(max(table_len, capacity.state_blocks), np.int32),
        table_starts=np.zeros((len(capacity.groups), sequences), np.int32),
        copies=ints([[0, 0]]),
        scored_rows=ints(range(min(tokens, capacity.max_scored_rows))),
        attached_lens=ints([attached_len] * sequences if attached_len else []),
        attached_starts=ints([0] + [attached_len] * sequences if attached_len else []),
        attached_ids=ints(np.arange(attached_len) % vocab_size),
        state_slots=ints([-1] * tokens if capacity.state_blocks else []),
    )


def _as_images(plan: StepPlan) -> StepPlan:
    none = np.zeros_like(plan.positions)
    tokens = np.column_stack([np.arange(len(none), dtype=np.int32), none, none, none])
    return replace(plan, image_tokens=tokens, lookahead=none)
