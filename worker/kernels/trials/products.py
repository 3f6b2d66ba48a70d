"""Trials of products and of routing. The device multiplies by a whole real weight, and the host by
a sample of its rows."""

from collections.abc import Collection

import torch
from torch import Tensor

from shoal.worker.kernels.operands import ExpertGate, ExpertStack, PlainLinear, num_factors
from shoal.worker.kernels.routing import ExpertChoice, RoutingRule, choose_experts
from shoal.worker.kernels.trials.judge import HOST, Judge, Operation, on_host

_SAMPLED_OUTPUTS = 62


def try_product(
    judge: Judge,
    multiply: Operation,
    x: Tensor,
    linear: PlainLinear,
    token_counts: Collection[int],
    rounds_inputs: bool = False,
) -> None:
    """With `rounds_inputs` they are powers of two, which survive rounding to FP8."""

    def powers_of_two(count: int) -> Tensor:
        return judge.normal(count).sign() / 2.0 ** judge.integers(4, count)

    if not linear.out_features:
        return
    rows = _sample(judge, linear.out_features).to(judge.device)
    x = judge.like(x, max(token_counts), powers_of_two if rounds_inputs else None)
    expected = judge.reference.linear(on_host(x).float(), _rows_on_host(linear, rows))
    for count in token_counts:
        # The rest of `expected` stands in, so that a few small results are judged against many.
        actual = torch.cat([on_host(multiply(x[:count], linear)[:, rows]), expected[count:]])
        judge.compare(
            f"{count} tokens by {linear.out_features} x {linear.in_features}", actual, expected
        )


def try_experts(
    judge: Judge,
    multiply: Operation,
    x: Tensor,
    stack: ExpertStack,
    slots: int,
    gate: ExpertGate | None,
    token_counts: Collection[int],
    addend: Tensor | None = None,
) -> None:
    """Each row of `x` goes to `slots` experts: the first, the middle one or the last."""
    assert isinstance(stack.linear, PlainLinear)
    if not stack.outputs:
        return
    width = stack.outputs // num_factors(gate)
    used = torch.tensor([0, stack.count // 2, stack.count - 1], device=HOST)
    columns = _sample(judge, width)
    own = torch.cat([columns + factor * width for factor in range(num_factors(gate))])
    rows = (used[:, None] * stack.outputs + own).flatten().to(judge.device)
    sampled = ExpertStack(_rows_on_host(stack.linear, rows), len(used), len(own))
    for count in token_counts:
        inputs = judge.like(x, count)
        picks, weights = judge.integers(len(used), count, slots), judge.normal(count, slots)
        known = ExpertChoice(picks.int(), weights)
        added = None if addend is None else judge.like(addend, count * slots)
        seen = (sampled, known, gate, None if added is None else on_host(added)[:, own])
        expected = judge.reference.grouped_linear(on_host(inputs).float(), *seen)
        choice = ExpertChoice(used[picks].int().to(judge.device), weights.to(judge.device))
        actual = multiply(inputs, stack, choice, gate, added)[:, columns.to(judge.device)]
        judge.compare(f"{count} tokens by {stack.outputs} x {x.shape[1]}", actual, expected)


def try_routing(judge: Judge, choose: Operation, logits: Tensor, rule: RoutingRule) -> ExpertChoice:
    logits = judge.like(logits, 5)
    actual: ExpertChoice = choose(logits, rule)
    compare_choices(judge, actual, choose_experts(*on_host((logits, rule))))
    return actual


def compare_choices(judge: Judge, actual: ExpertChoice, expected: ExpertChoice) -> None:
    judge.compare_exactly("the chosen experts", actual.experts, expected.experts)
    judge.compare("the experts' weights", actual.weights, expected.weights)


def _sample(judge: Judge, outputs: int) -> Tensor:
    ends = torch.tensor([0, outputs - 1], device=HOST)
    return torch.cat([ends, judge.integers(outputs, _SAMPLED_OUTPUTS)])


def _rows_on_host(linear: PlainLinear, rows: Tensor) -> PlainLinear:
    bias = None if linear.bias is None else on_host(linear.bias[rows])
    return PlainLinear(linear.in_features, len(rows), linear.matrix.rows(rows).copy_to(HOST), bias)
