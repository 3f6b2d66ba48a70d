"""LFM2's short convolution, divided among ranks by channel, and what others share with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from shoal.worker.kernels.interface import Body
from shoal.worker.kernels.operands import Convolution
from shoal.worker.kernels.recurrent_bodies import ShortConvolution
from shoal.worker.models.sharding import Division, split_width
from shoal.worker.models.slices import Slices, stacked
from shoal.worker.models.sublayers.interface import (
    BodyPlan,
    Needs,
    NotCovered,
    PoolPlaces,
    StatePart,
)

_TAPS = range(2, 17)


@dataclass(frozen=True, slots=True)
class Taps:
    """The weights of a causal convolution of each channel."""

    name: str
    count: int
    bias: bool
    activation: str | None = None  # by transformers' name

    def __post_init__(self) -> None:
        if self.count not in _TAPS or self.activation not in (None, "silu", "swish"):
            raise NotCovered(f"a convolution of {self.count} taps and {self.activation}")

    def num_bytes(self, channels: int) -> int:
        return 4 * channels * (self.count + self.bias)

    def state(self, *channels: range) -> StatePart:
        return StatePart([(1, run) for run in channels] * (self.count - 1))

    def load(self, slices: Slices, width: int, shares: Sequence[range]) -> Convolution:
        """Some runs of its `width` channels, end to end."""
        name, shape = f"{slices.prefix}{self.name}.weight", [width, 1, self.count]
        weight = torch.cat([slices.keep(slices.weights.read(name, shape, own)) for own in shares])
        bias = None
        if self.bias:
            bias = torch.cat([slices.vector(f"{self.name}.bias", width, own) for own in shares])
            bias = bias.float()
        return Convolution(weight[:, 0].t().float().contiguous(), bias, bool(self.activation))


@dataclass(frozen=True, slots=True)
class ShortConvolutionPlan(BodyPlan):
    name: str
    taps: Taps
    bias: bool

    def needs(self, hidden: int, division: Division) -> Needs:
        columns = split_width(hidden, division.size)
        own, merge = len(columns[division.rank]), division.merge_shape(hidden, columns)
        return Needs(
            matrices=[(3 * own, hidden, f"{self.name}.in_proj"), (*merge, f"{self.name}.out_proj")],
            activations=4 * own + merge[1],
            plain_bytes=self.taps.num_bytes(own),
            states=[self.taps.state(columns[division.rank])],
        )

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        columns, rank = split_width(slices.hidden, slices.division.size), slices.division.rank
        parts = stacked([f"{self.name}.in_proj"], [columns] * 3, rank)
        opening = slices.outward(*parts, bias=self.bias)
        convolution = self.taps.load(slices, slices.hidden, [columns[rank]])
        output = slices.inward(f"{self.name}.out_proj", columns, bias=self.bias)
        floats = self.taps.state(columns[rank]).floats
        return lambda places: ShortConvolution(opening, convolution, output, places.state(floats))
