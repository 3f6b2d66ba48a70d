"""Trials of the operations in which each token stands alone."""

from torch import Tensor

from shoal.worker.kernels.operands import ExpertGate, Gating, Norm
from shoal.worker.kernels.trials.judge import Judge, Operation, on_host

_TOKENS = 3


def try_norm(
    judge: Judge, add_and_norm: Operation, residual: Tensor, update: Tensor | None, norm: Norm
) -> None:
    if residual.stride(0) < residual.shape[1]:  # a lone row may have any stride
        residual = residual.new_empty(residual.shape)
    residual = judge.like(residual, _TOKENS)
    operands = (residual, None if update is None else judge.like(update, _TOKENS), norm)
    copies = on_host(operands)
    judge.compare("the norm", add_and_norm(*operands), judge.reference.add_rms_norm(*copies))
    judge.compare("the sum", residual, copies[0])


def try_activation(judge: Judge, activate: Operation, both: Tensor, kind: ExpertGate) -> None:
    judge.compare_calls(
        str(kind), activate, judge.reference.activate, judge.like(both, _TOKENS), kind
    )


def try_gate(judge: Judge, gate: Operation, x: Tensor, gates: Tensor, gating: Gating) -> None:
    operands = (judge.like(x, _TOKENS), judge.like(gates, _TOKENS), gating)
    judge.compare_calls("a gate", gate, judge.reference.gate, *operands)


def try_mix(judge: Judge, mix: Operation, x: Tensor, weights: Tensor) -> None:
    operands = (judge.like(x, _TOKENS * weights.shape[1]), judge.like(weights, _TOKENS))
    judge.compare_calls("the sum of the experts", mix, judge.reference.mix, *operands)
