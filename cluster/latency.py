"""Percentiles of waiting times, as the benchmark and the simulator both report them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Self


@dataclass(frozen=True, slots=True)
class Latency:
    """In milliseconds, by nearest rank: each percentile is a value that occurred."""

    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def if_any(cls, seconds: Iterable[float]) -> Self | None:
        values = list(seconds)
        return cls.of(values) if values else None

    @classmethod
    def of(cls, seconds: Iterable[float]) -> Self:
        ordered = sorted(seconds)
        ranked = (ordered[math.ceil(len(ordered) * percent / 100) - 1] for percent in (50, 90, 99))
        return cls(*(round(1000 * value, 2) for value in (fmean(ordered), *ranked)))
