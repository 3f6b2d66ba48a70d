"""A decoder as a list of sublayers, each of which adds something to the hidden state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shoal.engine.cache.kinds import CacheKind
from shoal.worker.kernels.interface import Body
from shoal.worker.kernels.operands import LayerCache, Norm, StatePlace
from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sharding import Division, Heads, MatrixShape
from shoal.worker.models.slices import Slices
from shoal.worker.models.vocabulary import VocabularySlice


class NotCovered(Exception):
    """The config asks for something that no sublayer does, so stock modules run the model."""


@dataclass(frozen=True, slots=True)
class RmsNorm:
    name: str | None  # None for a norm that has no weight
    eps: float
    offset: float = 0.0  # added to the stored weight
    factor: float = 1.0  # of the result
    tensor: str = "weight"

    def load(self, slices: Slices, width: int | None = None) -> Norm:
        if self.name is None:
            return Norm(slices.keep(torch.ones(width or slices.hidden)).float(), self.eps)
        stored = slices.vector(f"{self.name}.{self.tensor}", width).float()
        return Norm((stored + self.offset) * self.factor, self.eps)


@dataclass(frozen=True, slots=True)
class StatePart:
    """Runs of heads or channels, end to end. Each is its unit's floats, and the rank's units."""

    runs: Sequence[tuple[int, range]]

    @property
    def floats(self) -> int:
        return sum(unit * len(units) for unit, units in self.runs)


@dataclass(frozen=True, slots=True)
class Needs:
    """What a body takes on one rank."""

    matrices: Sequence[MatrixShape]
    activations: int  # elements alive at once, for each token
    cache: CacheKind | None = None
    kv_shape: tuple[int, int] = (0, 0)  # KV heads, and their size
    kv_module: str = ""  # under which a checkpoint may have scales for the KV
    has_values: bool = True  # False for a cache of keys alone
    heads: Heads | None = None
    rotary: Rotary | None = None
    plain_bytes: int = 0  # of weights that keep out of the weight format
    float_elements: int = 0  # of more such weights, in the model's dtype
    spare_bytes: int = 0  # working memory that does not grow with the step
    states: Sequence[StatePart] = ()  # of a sequence's recurrent state


class PoolPlaces(Protocol):
    """What a body is given once the pool exists."""

    layer_inputs: Tensor  # a row for each token of the current step, and then spare ones

    def cache(self, kv_heads: int, owner: int | None = None) -> tuple[LayerCache, int]:
        """Its part of the pool, and its cache group.

        A body that needs no cache may only ask for another's, numbered among those that have one.
        """

    def state(self, floats: int) -> StatePlace:
        """The next of the parts that its needs list."""

    def rotary_table(self, rotary: Rotary) -> Tensor: ...


class BodyPlan(ABC):
    @abstractmethod
    def needs(self, hidden: int, division: Division) -> Needs: ...

    @abstractmethod
    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        """Read the rank's weights. The result may be called again, for another pool."""


class LayerInputsPlan(ABC):
    """What a model makes of each token for its bodies to read, beside the hidden state."""

    @property
    @abstractmethod
    def total_width(self) -> int: ...

    @abstractmethod
    def needs(self, hidden: int, own_tokens: int) -> Needs:
        """For a rank that holds so many tokens of the vocabulary."""

    @abstractmethod
    def load(
        self, slices: Slices, vocabulary: VocabularySlice
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The result takes a step's token ids and their embeddings."""


@dataclass(frozen=True, slots=True)
class SublayerPlan:
    """hidden += gain * after(body(before(hidden)))"""

    before: RmsNorm | None
    body: BodyPlan
    after: RmsNorm | None = None
    gain: float = 1.0
    scale: str | None = None  # a stored number, which then multiplies the whole hidden state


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
    embedding: str = "embed_tokens"
    # Pieces of published names, each with what the sublayers call it.
    renamed: Sequence[tuple[str, str]] = ()
    layer_inputs: LayerInputsPlan | None = None
