"""A decoder as a list of sublayers, each of which adds something to the hidden state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shoal.engine.cache.kinds import CacheKind
from shoal.worker.kernels.interface import Body, LayerCache, Norm
from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sharding import Division, Heads
from shoal.worker.models.slices import Slices


class NotCovered(Exception):
    """The config asks for something that no sublayer does, so stock modules run the model."""


@dataclass(frozen=True, slots=True)
class RmsNorm:
    name: str | None  # None for a norm that has no weight
    eps: float
    offset: float = 0.0  # added to the stored weight

    def load(self, slices: Slices, width: int | None = None) -> Norm:
        if self.name is None:
            return Norm(slices.keep(torch.ones(width or slices.hidden)).float(), self.eps)
        return Norm(slices.vector(f"{self.name}.weight", width).float() + self.offset, self.eps)


@dataclass(frozen=True, slots=True)
class Needs:
    """What a body takes on one rank."""

    matrices: Sequence[tuple[int, int]]  # outputs and inputs
    activations: int  # elements alive at once, for each token
    cache: CacheKind | None = None
    kv_width: int = 0
    has_values: bool = True  # False for a cache of keys alone
    heads: Heads | None = None
    rotary: Rotary | None = None
    plain_bytes: int = 0  # of weights that keep out of the weight format
    float_elements: int = 0  # of more such weights, in the model's dtype
    spare_bytes: int = 0  # working memory that does not grow with the step


class PoolPlaces(Protocol):
    """What a body is given once the pool exists."""

    def cache(self, kv_heads: int) -> tuple[LayerCache, int]:
        """Its part of the pool, and its cache group. Only a body that needs a cache may ask."""

    def rotary_table(self, rotary: Rotary) -> Tensor: ...


class BodyPlan(ABC):
    @abstractmethod
    def needs(self, hidden: int, division: Division) -> Needs: ...

    @abstractmethod
    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        """Read the rank's weights. The result may be called again, for another pool."""


@dataclass(frozen=True, slots=True)
class SublayerPlan:
    """hidden += gain * after(body(before(hidden)))"""

    before: RmsNorm | None
    body: BodyPlan
    after: RmsNorm | None = None
    gain: float = 1.0


@dataclass(frozen=True, slots=True)
class Architecture:
    """What a family makes of a config. Tensor names are relative to the decoder's own."""

    config: PreTrainedConfig  # of the text decoder
    sublayers: Sequence[SublayerPlan]
    final_norm: RmsNorm
    tied: bool
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    # Each way that checkpoints name the decoder, with the output projection's name beside it.
    layouts: Sequence[tuple[str, str]] = (("model.", "lm_head"), ("", "lm_head"))
