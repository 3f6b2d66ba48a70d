"""Before graphs serve, a few steps must give the same logits on them as when they run plainly."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shoal.engine.cache.kinds import State
from shoal.engine.plan import Capacity, StepPlan, ints
from shoal.worker.devices.executor import Executor, LoadedRank
from shoal.worker.models.interface import TwoStageModel
from shoal.worker.models.likeness import row_errors

_SEQUENCES, _CHUNK, _ATTACHED = 3, 5, 2  # where there is room; they leave padding in a bucket
# Of the median row. Padding changes how sums are rounded, which may even send a token to another
# expert, so the worst row may be three times as far off.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.2, torch.bfloat16: 0.2}


def check_replay(graphs: Executor) -> None:
    """Every rank calls this at once, and rank 0 raises. The pool is left as it was, all zeros.

    Graphs are captured on padding alone, so any input that one has fixed differs here.
    """
    rank = graphs.rank
    replayed, plain = _logits(graphs), _logits(Executor(rank))
    tolerance = _TOLERANCE[rank.kernels.dtype]
    for (kind, actual), (_, expected) in zip(replayed, plain, strict=True):
        errors = row_errors(actual, expected)
        if not (errors.median() <= tolerance and errors.max() <= 3 * tolerance):
            raise ValueError(
                f"the logits of a replayed {kind} step are up to {errors.max():.0%} off those of "
                "the same step run plainly"
            )


def _logits(execute: Executor) -> list[tuple[str, Tensor]]:
    rank, results = execute.rank, []
    plans = list(trial_plans(rank))
    sampled = torch.tensor(_token_ids(range(_SEQUENCES), rank), device=rank.kernels.device).long()
    rank.model.reset()
    try:
        for plan in plans:
            logits = execute(plan, sampled if rank.collective.rank == 0 else None)
            if logits is not None and rank.collective.rank == 0:
                kind = "mixed" if len(plan.token_ids) > len(plan.context_lens) else "decode"
                results.append((kind, logits.to("cpu", copy=True)))
    finally:
        rank.pool[:, : len(plans[-1].block_ids)].zero_()
    return results


def trial_plans(rank: LoadedRank) -> Iterator[StepPlan]:
    """A chunk beside single tokens, then decodes of tokens that only rank 0's device knows.

    With an encoder, a step for each sequence comes first, and encodes its attachment.
    """
    capacity = rank.capacity
    attached = min(capacity.max_attached_len, _ATTACHED)
    start, tokens = min(attached, 1), min(capacity.max_batch_tokens, capacity.max_scored_rows)
    chunk = min(_CHUNK, tokens // 2 + 1, capacity.max_model_len - start - 1)
    chunk = max(chunk, 1) if isinstance(rank.model, TwoStageModel) else 1
    length = min(start + chunk + 1, capacity.max_model_len)
    sizes = _table_sizes(capacity, length, attached)
    count = min(_SEQUENCES, tokens - chunk + 1, capacity.num_blocks // sum(sizes))
    # Sequence s has the table at `tables[g, s]` in group g, and each block id is its own index.
    tables = ints([0, *accumulate(sizes)][:-1])[:, None] + sum(sizes) * ints(range(count))

    def plan(spans: list[range], first: int = 0, *, are_sampled: bool = False) -> StepPlan:
        own, starts = tables[:, first : first + len(spans)], ints([0, *accumulate(map(len, spans))])
        rows, encoded = range(starts[-1]), attached * (spans[0].start == 0)
        state_slots = ints([-1] * len(rows))
        state_slots[starts[1:] - 1] = own[-1]
        return StepPlan(
            token_ids=ints([-1 - r for r in rows] if are_sampled else _token_ids(rows, rank)[::-1]),
            positions=ints([position for span in spans for position in span]),
            query_starts=starts,
            context_lens=ints([span.stop for span in spans]),
            block_ids=ints(range(count * sum(sizes))),
            table_starts=own,
            copies=np.zeros((0, 2), np.int32),
            scored_rows=ints(rows),
            attached_lens=ints([attached] * len(spans)),
            attached_starts=ints([0, encoded]),
            attached_ids=ints(_token_ids(range(first, first + encoded), rank)),
            state_slots=state_slots,
        )

    for sequence in range(count * start):
        yield plan([range(1)], sequence)
    spans = [range(start, start + chunk), *[range(start, start + 1)] * (count - 1)]
    yield plan(spans)
    if start + chunk < length:
        yield plan([range(span.stop, span.stop + 1) for span in spans], are_sampled=True)


def _table_sizes(capacity: Capacity, length: int, attached: int) -> list[int]:
    return [
        group.blocks
        if isinstance(group, State)
        else -(-group.num_entries(length, attached) // capacity.block_size)
        for group in capacity.groups
    ]


def _token_ids(numbers: range, rank: LoadedRank) -> list[int]:
    """Ordinary ones: special and untrained tokens lie at the ends of a vocabulary."""
    size = rank.blueprint.vocab_size
    return [(size // 8 + 7 * number) % size for number in numbers]
