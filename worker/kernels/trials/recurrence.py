"""Trials of the operations that carry a state."""

from collections.abc import Sequence

from torch import Tensor

from shoal.worker.kernels.operands import Convolution, Recurrence, StatePlace
from shoal.worker.kernels.trials.judge import Judge, Operation, on_host

# The positions that each sequence computes. It leaves its last state where it read its first.
_STEPS = {
    "a mixed step": (range(18), range(5, 7), range(0)),
    "decodes": (range(18, 19), range(7, 8), range(1)),
}


def try_convolution(
    judge: Judge, convolve: Operation, x: Tensor, convolution: Convolution, state: StatePlace
) -> None:
    floats = convolution.weight[1:].numel()
    _try_steps(judge, convolve, judge.reference.convolve, [x], convolution, state, floats)


def try_recurrence(
    judge: Judge, recur: Operation, inputs: Sequence[Tensor], rule: Recurrence, state: StatePlace
) -> None:
    floats = len(rule.rates) * rule.key_dim * rule.value_dim
    _try_steps(judge, recur, judge.reference.recur, inputs, rule, state, floats)


def _try_steps(
    judge: Judge,
    tried: Operation,
    known: Operation,
    inputs: Sequence[Tensor],
    rule: Convolution | Recurrence,
    real: StatePlace,
    floats: int,
) -> None:
    planes, _, page = real.pool.shape
    offset = min(real.offset, 64 + real.offset % 16)  # Triton compiles for its remainder by 16
    blocks = -(-(offset + floats) // (planes * page))
    block_ids = judge.shuffled(3 * blocks)
    state = StatePlace(judge.normal(planes, len(block_ids), page).to(judge.device), offset)
    for what, spans in _STEPS.items():
        tables = range(0, len(block_ids), blocks)
        slots = [
            table if position == span[-1] else -1
            for span, table in zip(spans, tables, strict=True)
            for position in span
        ]
        batch = judge.batch(spans, block_ids, tables, slots)
        own, known_state = tuple(judge.like(x, len(slots)) for x in inputs), on_host(state)
        expected = known(*on_host(own), on_host(rule), known_state, on_host(batch))
        judge.compare(what, tried(*own, rule, state, batch), expected)
        judge.compare(f"the states after {what}", state.pool, known_state.pool)
