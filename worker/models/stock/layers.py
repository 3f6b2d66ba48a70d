"""What takes the place of a stock module's large matrices."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import Linear
from shoal.worker.models.vocabulary import VocabularySlice

# From every token's input to the output projection, the rows that it is to project.
pick_rows: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("pick_rows")


@dataclass(frozen=True, slots=True)
class Cut:
    """One rank's share of a linear layer: some outputs, or some inputs, or else all of it."""

    outputs: range | None = None
    inputs: range | None = None
    hidden: bool = False  # whether the modules around it still see whole inputs and outputs


@dataclass(frozen=True, slots=True)
class Projection:
    """The forward pass of a linear layer."""

    linear: Linear
    cut: Cut
    out_features: int
    kernels: Kernels
    collective: Collective

    def __call__(self, x: Tensor) -> Tensor:
        cut, kernels = self.cut, self.kernels
        if cut.hidden and cut.inputs is not None:
            x = x[..., cut.inputs.start : cut.inputs.stop]
        rows = x.reshape(-1, x.shape[-1]).to(kernels.activation_dtype).contiguous()
        y = kernels.project(rows, self.linear)
        if cut.inputs is not None:
            y = self.collective.all_reduce(y)
        elif cut.hidden and cut.outputs is not None:
            padding = (cut.outputs.start, self.out_features - cut.outputs.stop)
            y = self.collective.all_reduce(nn.functional.pad(y, padding))
        return y.view(*x.shape[:-1], y.shape[-1])


@dataclass(frozen=True, slots=True)
class Head:
    """The output projection, of the scored rows alone. Ranks other than 0 get no rows."""

    linear: Linear
    vocabulary: VocabularySlice
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.vocabulary.logits(pick_rows.get()(x[0]).to(self.dtype), self.linear)
        return x.new_empty(1, 0, self.vocabulary.size) if logits is None else logits[None]


class PackedEmbedding(nn.Embedding):
    """Goes between `nn.Embedding` and a model's subclass, which may scale what it looks up."""

    table: Linear
    vocabulary: VocabularySlice

    @classmethod
    def adopt(cls, module: nn.Embedding, table: Linear, vocabulary: VocabularySlice) -> None:
        own = type(module)
        module.__class__ = cls if own is nn.Embedding else type(own.__name__, (own, cls), {})
        vars(module).update(table=table, vocabulary=vocabulary)

    def forward(self, input: Tensor) -> Tensor:
        return self.vocabulary.embed(input.flatten().int(), self.table).view(*input.shape, -1)
