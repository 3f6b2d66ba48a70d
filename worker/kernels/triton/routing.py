"""Chooses each token's experts by a rule, and sorts the choices by expert, all on the device."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.kernels.routing import ExpertChoice, RoutingRule
from shoal.worker.kernels.triton.shapes import power_of_two

SORT_CHUNK = 2048
LEAST_MERIT = tl.constexpr(-1e38)


@dataclass(frozen=True, slots=True)
class SortedChoice(ExpertChoice):
    """A pair is one slot of one token. Expert e has the pairs order[starts[e] : starts[e + 1]]."""

    order: Tensor
    starts: Tensor


@triton.jit
def _best(merits, allowed, lanes, WIDTH: tl.constexpr):
    """The largest of the allowed merits, and the first lane that has it."""
    most = tl.max(tl.where(allowed, merits, float("-inf")), 0)
    return most, tl.min(tl.where(allowed & (merits == most), lanes, WIDTH), 0)


@triton.jit
def _in_best_groups(
    merits,
    real,
    lanes,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    standings = merits
    for group in range(GROUPS):
        inside = lanes // SIZE == group
        first, lane = _best(merits, inside, lanes, WIDTH)
        second = tl.max(tl.where(inside & (lanes != lane), merits, LEAST_MERIT), 0)
        standings = tl.where(inside, first + second, standings)
    dropped = real
    for _ in range(KEPT):
        _standing, leader = _best(standings, dropped, lanes, WIDTH)
        dropped = dropped & (lanes // SIZE != leader // SIZE)
    return real & ~dropped


@triton.jit
def route_kernel(
    logits,
    choice_bias,
    expert_scales,
    experts,
    weights,
    scale,
    ROUTED: tl.constexpr,
    CHOSEN: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SHARED: tl.constexpr,
    SHARED_GATE: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, WIDTH)
    allowed = lanes < ROUTED
    row = logits + token * (ROUTED + SHARED_GATE)
    merits = tl.load(row + lanes, allowed, float("-inf"))
    if SIGMOID:
        scores = 1.0 / (1.0 + tl.exp(-merits))
    else:
        scores = tl.exp(merits - tl.max(merits, 0))
        scores /= tl.sum(scores, 0)
    if choice_bias is not None:
        merits = scores + tl.load(choice_bias + lanes, allowed, 0.0)
    elif KEPT < GROUPS:
        merits = scores
    merits = tl.where(merits > LEAST_MERIT, merits, LEAST_MERIT)  # even NaN gets real experts
    if KEPT < GROUPS:
        allowed = _in_best_groups(merits, allowed, lanes, ROUTED // GROUPS, GROUPS, KEPT, WIDTH)

    slots = tl.arange(0, SLOTS)
    chosen = slots + (ROUTED - CHOSEN)  # which is right for the shared ones
    shares = tl.full([SLOTS], 0.0, tl.float32)
    for slot in range(CHOSEN):
        _merit, expert = _best(merits, allowed, lanes, WIDTH)
        allowed = allowed & (lanes != expert)
        chosen = tl.where(slots == slot, expert, chosen)
        shares = tl.where(slots == slot, tl.sum(tl.where(lanes == expert, scores, 0.0), 0), shares)
    if NORMALIZE:
        shares /= tl.sum(shares, 0) + 1e-20
    shares *= scale
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen, slots < CHOSEN, 0.0)
    if SHARED_GATE:
        shares = tl.where(slots < CHOSEN, shares, 1.0 / (1.0 + tl.exp(-tl.load(row + ROUTED))))
    else:
        shares = tl.where(slots < CHOSEN, shares, 1.0)
    pairs = token * (CHOSEN + SHARED) + slots
    tl.store(experts + pairs, chosen, slots < CHOSEN + SHARED)
    tl.store(weights + pairs, shares, slots < CHOSEN + SHARED)


@triton.jit(do_not_specialize=["num_pairs"])
def sort_kernel(experts, order, starts, num_pairs, CHUNK: tl.constexpr):
    """Program e lists expert e's pairs. The last program has none, and only marks the end."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, CHUNK)
    earlier = tl.full([CHUNK], 0, tl.int32)
    for done in range(0, num_pairs, CHUNK):
        chosen = tl.load(experts + done + lanes, done + lanes < num_pairs, expert)
        earlier += (chosen < expert).to(tl.int32)
    place = tl.sum(earlier, 0)
    tl.store(starts + expert, place)
    for done in range(0, num_pairs, CHUNK):
        own = tl.load(experts + done + lanes, done + lanes < num_pairs, -1) == expert
        tl.store(order + place + tl.cumsum(own.to(tl.int32), 0) - 1, done + lanes, own)
        place += tl.sum(own.to(tl.int32), 0)


@triton.jit(do_not_specialize=["tokens"])
def choose_all_kernel(experts, weights, order, starts, tokens, CHUNK: tl.constexpr):
    """As `sort_kernel`, where each token's slot e goes to expert e."""
    expert, count = tl.program_id(0), tl.num_programs(0) - 1
    tl.store(starts + expert, expert * tokens)
    for done in range(0, tl.where(expert < count, tokens, 0), CHUNK):
        rows = done + tl.arange(0, CHUNK)
        pairs = rows * count + expert
        tl.store(order + expert * tokens + rows, pairs, rows < tokens)
        tl.store(experts + pairs, expert, rows < tokens)
        tl.store(weights + pairs, 1.0, rows < tokens)


def _blank_choice(tokens: int, slots: int, count: int, device: torch.device) -> SortedChoice:
    experts, order, starts = (
        torch.empty(shape, dtype=torch.int32, device=device)
        for shape in ((tokens, slots), (tokens * slots,), (count + 1,))
    )
    return SortedChoice(experts, torch.empty_like(experts, dtype=torch.float32), order, starts)


def sort_with_torch(choice: ExpertChoice, count: int) -> SortedChoice:
    experts, order = choice.experts.flatten().sort(stable=True)
    numbers = torch.arange(count + 1, dtype=torch.int32, device=experts.device)
    starts = torch.searchsorted(experts, numbers, out_int32=True)
    return SortedChoice(choice.experts, choice.weights, order.int(), starts)


def choose_all(tokens: int, count: int, device: torch.device) -> SortedChoice:
    choice = _blank_choice(tokens, count, count, device)
    choose_all_kernel[(count + 1,)](
        choice.experts, choice.weights, choice.order, choice.starts, tokens, CHUNK=SORT_CHUNK
    )
    return choice


def choose_and_sort(logits: Tensor, rule: RoutingRule) -> SortedChoice:
    tokens, count = len(logits), rule.routed + rule.shared
    choice = _blank_choice(tokens, rule.slots, count, logits.device)
    route_kernel[(tokens,)](
        logits,
        rule.choice_bias,
        rule.expert_scales,
        choice.experts,
        choice.weights,
        float(rule.scale),
        ROUTED=rule.routed,
        CHOSEN=rule.chosen,
        GROUPS=rule.groups,
        KEPT=rule.kept_groups,
        SHARED=rule.shared,
        SHARED_GATE=int(rule.shared_gate),
        SIGMOID=rule.scoring == "sigmoid",
        NORMALIZE=rule.normalize,
        WIDTH=power_of_two(rule.routed),
        SLOTS=power_of_two(rule.slots),
        num_warps=1,  # its many small reductions then need no shared memory
    )
    sort_kernel[(count + 1,)](
        choice.experts, choice.order, choice.starts, len(choice.order), CHUNK=SORT_CHUNK
    )
    return choice
