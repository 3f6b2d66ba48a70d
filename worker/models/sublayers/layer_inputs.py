"""Gemma's per-layer embeddings: what makes them from the tokens, and the body that reads one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.worker.kernels.interface import Body
from shoal.worker.kernels.layer_inputs import GatedInput
from shoal.worker.models.sharding import EMBEDDING, Division, named
from shoal.worker.models.slices import Part, Slices
from shoal.worker.models.sublayers.interface import (
    BodyPlan,
    LayerInputsPlan,
    Needs,
    PoolPlaces,
    RmsNorm,
)
from shoal.worker.models.vocabulary import VocabularySlice


@dataclass(frozen=True, slots=True)
class PerLayerEmbeddings(LayerInputsPlan):
    """A second embedding of the token, plus a normed projection of the first.

    The table is the larger part of such a model, and is divided among ranks by token.
    """

    layers: int
    width: int  # of one layer's
    eps: float

    @property
    def total_width(self) -> int:
        return self.layers * self.width

    def needs(self, hidden: int, own_tokens: int) -> Needs:
        total = self.total_width
        return Needs(
            matrices=named(EMBEDDING, (own_tokens, total), (total, hidden)), activations=2 * total
        )

    def load(
        self, slices: Slices, vocabulary: VocabularySlice
    ) -> Callable[[Tensor, Tensor], Tensor]:
        kernels, total = slices.kernels, self.total_width
        slices = replace(slices, format=slices.format.for_tables())
        name = "embed_tokens_per_layer.weight"
        # A model that exits early has only the first of the layers that are stored.
        stored = max((total, *slices.weights.shapes.get(slices.prefix + name, ())[1:]))
        shape = [vocabulary.size, stored]
        wide, own = replace(slices, hidden=total), vocabulary.tokens
        table = wide.adapt_embedding(wide.table(name, shape, own, None), name, shape, own)
        outputs = Part("per_layer_model_projection", stored, range(total))
        projection = slices.outward(outputs, bias=False)
        # The projection is to be divided by the root of the hidden size, which only eps notices.
        eps = self.eps * slices.hidden
        norm = RmsNorm("per_layer_projection_norm", eps).load(slices, self.width)
        # transformers rounds it to the model's dtype.
        scale = torch.tensor(self.width**0.5, dtype=kernels.dtype, device="cpu").item()

        def layer_inputs(token_ids: Tensor, embeddings: Tensor) -> Tensor:
            projected = kernels.project(embeddings, projection).view(-1, self.width)
            normed = kernels.add_rms_norm(projected, None, norm).view(-1, total)
            return normed.add_(vocabulary.embed(token_ids, table).mul_(scale)).mul_(0.5**0.5)

        return layer_inputs


@dataclass(frozen=True, slots=True)
class GatedInputPlan(BodyPlan):
    name: str
    layer: int
    width: int

    def needs(self, hidden: int, division: Division) -> Needs:
        return Needs([(self.width, hidden), (hidden, self.width)], activations=2 * self.width)

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        gate = Part(f"{self.name}.per_layer_input_gate", self.width, range(self.width))
        output = Part(f"{self.name}.per_layer_projection", slices.hidden, range(slices.hidden))
        opening = slices.outward(gate, bias=False)
        closing = replace(slices, hidden=self.width).outward(output, bias=False)
        own = slice(self.layer * self.width, (self.layer + 1) * self.width)
        return lambda places: GatedInput(opening, places.layer_inputs[:, own], closing)
