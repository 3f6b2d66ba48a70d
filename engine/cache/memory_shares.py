"""Divides one host's or one GPU's memory among models, whichever of them are running."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True, slots=True)
class MemoryNeed:
    """One replica's, in bytes."""

    least: int  # to serve a short context in small steps
    enough: int  # for its whole context and its usual step
    wanted: int  # more would go unused
    beside_plan: int = 0  # the part of each that the replica's own memory plan does not count


def divide(budget: int, needs: Sequence[MemoryNeed | None], copies: Sequence[int]) -> list[int]:
    """The share of each copy of each model, which is 0 for a model that has no room.

    In order, each gets the least that it needs, if that is left. All are then raised together to
    enough, and then to what they want. Models whose need is unknown split the rest.
    """
    shares = [0] * len(needs)
    levels: dict[int, tuple[int, int, int]] = {}
    for index, (need, count) in enumerate(zip(needs, copies, strict=True)):
        if need is not None and count and need.least * count <= budget:
            levels[index], shares[index] = (need.least, need.enough, need.wanted), need.least
            budget -= need.least * count
    for low, high in pairwise(range(3)):
        gaps = {index: level[high] - level[low] for index, level in levels.items()}
        wished = sum(gap * copies[index] for index, gap in gaps.items())
        granted = min(wished, budget)
        for index, gap in gaps.items():
            shares[index] += gap * granted // max(wished, 1)
        budget -= granted
    unknown = [index for index, need in enumerate(needs) if need is None and copies[index]]
    for index in unknown:
        shares[index] = budget // sum(copies[other] for other in unknown)
    return shares
