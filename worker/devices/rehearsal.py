"""The largest steps that the scheduler may ask for, run at start-up to see what they take."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from shoal.engine.plan import Capacity, Ints, StepPlan
from shoal.engine.sampling.ops import Filter
from shoal.worker.devices.executor import Executor, LoadedRank


def rehearse(rank: LoadedRank) -> None:
    """Run and sample the largest steps. That also compiles every kernel that they use."""
    execute, ops = Executor(rank), rank.kernels.sampling_ops
    for plan in largest_plans(rank.capacity, rank.blueprint.vocab_size):
        logits = execute(plan)
        if logits is not None and rank.collective.rank == 0:
            scores, _logprobs = logits.clone(), logits.log_softmax(1)
            ops.argmax(scores)
            ops.warp(scores, [Filter(0.9, 50, 0.9, 0.01)] * len(scores))
            ops.draw(scores, [0.5] * len(scores))


def largest_plans(capacity: Capacity, vocab_size: int) -> Iterator[StepPlan]:
    """Every table names only block 0, so a pool of one block will do."""
    yield _plan(capacity, vocab_size, min(capacity.max_attached_len, 1))
    if capacity.max_attached_len > 1:
        yield _plan(capacity, vocab_size, capacity.max_attached_len)


def _plan(capacity: Capacity, vocab_size: int, attached_len: int) -> StepPlan:
    """One decode, which also encodes an attachment, beside prompts as long as they can be."""
    tokens, longest = capacity.max_batch_tokens - attached_len, capacity.max_model_len
    lengths = [1, *(min(longest, tokens - start) for start in range(1, tokens, longest))]
    sequences = len(lengths)
    return StepPlan(
        token_ids=_ints(np.arange(tokens) % vocab_size),
        positions=_ints(np.concatenate([np.arange(length) for length in lengths])),
        query_starts=_ints([0, *accumulate(lengths)]),
        context_lens=_ints(lengths),
        block_ids=np.zeros(max(longest, attached_len) // capacity.block_size + 1, np.int32),
        table_starts=np.zeros((len(capacity.groups), sequences), np.int32),
        copies=_ints([[0, 0]]),
        scored_rows=_ints(range(min(tokens, capacity.max_scored_rows))),
        attached_lens=_ints([attached_len] * sequences if attached_len else []),
        attached_starts=_ints([0] + [attached_len] * sequences if attached_len else []),
        attached_ids=_ints(np.arange(attached_len) % vocab_size),
        state_slots=_ints([-1] * tokens if capacity.state_blocks else []),
    )


def _ints(values: object) -> Ints:
    return np.array(values, np.int32)
