"""A draft head is one decoder layer, with a way into it and a way out.

Its entry at position p joins the model's states at p to token p + 1, and predicts token p + 2.
To go further, it takes its own output in place of the model's states.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Body
from shoal.worker.kernels.operands import Norm
from shoal.worker.models.sharding import Division, split_width
from shoal.worker.models.slices import Part, Slices
from shoal.worker.models.sublayers.interface import Needs, PoolPlaces

Transform = Callable[[Tensor], Tensor]


class ModelEnds(NamedTuple):
    """What a head may share with the model."""

    embed: Transform  # token ids -> embeddings
    final_norm: Norm
    logits: Callable[[Tensor], Tensor | None]  # None on the ranks other than 0


@dataclass(frozen=True, slots=True)
class HeadLayer:
    """One rank's slice of a head."""

    fuse: Transform  # the model's tapped states -> the head's states
    enter: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # ids, states -> residual, normed
    attention: Callable[[PoolPlaces], Body]
    mlp_norm: Norm
    mlp: Callable[[PoolPlaces], Body]
    final_norm: Norm
    feeds_back_normed: bool  # whether its next states are taken after the final norm
    logits: Callable[[Tensor], Tensor | None]  # over the model's whole vocabulary


class HeadPlan(ABC):
    title: str  # for start-up
    hidden: int
    taps: Sequence[int]  # it reads the residual after each of these numbers of sublayers

    @abstractmethod
    def needs(self, hidden: int, division: Division) -> Sequence[Needs]:
        """`hidden` is the model's. Exactly one of them has a cache."""

    @abstractmethod
    def load(self, slices: Slices, ends: ModelEnds, collective: Collective) -> HeadLayer:
        """`slices` are the model's, under the decoder's prefix."""


def joining_shape(hidden: int, inputs: int, division: Division) -> tuple[int, int]:
    return len(split_width(hidden, division.size)[division.rank]), inputs


def load_joining(slices: Slices, name: str, inputs: int, collective: Collective) -> Transform:
    """A projection from states side by side to one. Each rank computes some of its outputs."""
    kernels, shares = slices.kernels, split_width(slices.hidden, collective.size)
    part = Part(name, slices.hidden, shares[collective.rank])
    linear, widths = replace(slices, hidden=inputs).outward(part, bias=False), [*map(len, shares)]
    return lambda x: collective.all_gather_columns(kernels.linear(x, linear), widths)
