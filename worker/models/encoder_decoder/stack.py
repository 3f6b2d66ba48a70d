"""An encoder and a decoder, each a stack of residual sublayers that a family puts together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shoal.engine.cache.kinds import FULL, Cross
from shoal.engine.cache.memory_plan import CacheShape, Footprint
from shoal.engine.plan import Capacity
from shoal.engine.settings import EngineSettings
from shoal.worker.collectives.interface import Collective
from shoal.worker.formats.kv import KvFormat
from shoal.worker.formats.published.scheme import OUTPUT_PROJECTION, Scheme
from shoal.worker.kernels.bodies import Merge
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import AttentionSpec, Batch, LayerCache, Linear
from shoal.worker.models.cache_layout import CacheLayout
from shoal.worker.models.interface import Blueprint, DeviceStep, TwoStageModel
from shoal.worker.models.sharding import EMBEDDING, named, scaled, split_heads, split_width
from shoal.worker.models.slices import Part, Slices
from shoal.worker.models.vocabulary import VocabularySlice

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class StackShape:
    layers: int
    heads: int
    head_dim: int
    mlp_width: int


@dataclass(slots=True)
class StackAttention:
    kernels: Kernels
    inward: Linear  # queries, keys and values; for cross-attention only the queries
    source: Linear | None  # cross-attention's keys and values, from the encoder's output
    output: Merge
    spec: AttentionSpec
    cache: LayerCache = field(init=False)
    group: int = 0

    def __call__(self, x: Tensor, batches: Sequence[Batch], collective: Collective) -> Tensor:
        kernels, batch = self.kernels, batches[self.group]
        queries, *kv = self._project(x, self.inward)
        if kv:
            kernels.write_kv(kv[0], kv[1], self.cache, batch.slots)
        mixed = kernels.attend(queries, self.cache, self.spec, batch)
        return self.output(mixed.flatten(1), kernels, collective)

    def remember(self, encoded: Tensor, slots: Tensor) -> None:
        assert self.source is not None
        keys, values = self._project(encoded, self.source)
        self.kernels.write_kv(keys, values, self.cache, slots)

    def _project(self, x: Tensor, linear: Linear) -> Sequence[Tensor]:
        shape = (len(x), -1, len(self.spec.kv_head_of), self.spec.head_dim)
        return self.kernels.linear(x, linear).view(shape).unbind(1)


@dataclass(frozen=True, slots=True)
class StackMlp:
    kernels: Kernels
    up: Linear
    activate: Function
    down: Merge

    def __call__(self, x: Tensor, batches: Sequence[Batch], collective: Collective) -> Tensor:
        return self.down(self.activate(self.kernels.linear(x, self.up)), self.kernels, collective)


@dataclass(frozen=True, slots=True)
class Stack:
    table: Linear
    enter: Callable[[Tensor, Tensor], Tensor]  # (token embeddings, positions) to the first state
    sublayers: Sequence[tuple[Function, StackAttention | StackMlp]]  # each with its norm
    norm_first: bool
    leave: Function

    @property
    def attentions(self) -> list[StackAttention]:
        return [sublayer for _, sublayer in self.sublayers if isinstance(sublayer, StackAttention)]


class EncoderDecoderBlueprint(Blueprint):
    name = "encoder-decoder"

    def __init__(
        self,
        settings: EngineSettings,
        scheme: Scheme | None,
        encoder: StackShape,
        decoder: StackShape,
        *,
        hidden: int,
        vocab_size: int,
        max_len: int,
        extensible: bool = False,
        tables: int = 1,
        mlp_matrices: int = 2,
        plain_elements: int = 0,
    ) -> None:
        super().__init__(settings, scheme)
        self.encoder, self.decoder = encoder, decoder
        self.hidden, self.vocab_size = hidden, vocab_size
        self._tables, self._mlp_matrices, self._plain = tables, mlp_matrices, plain_elements
        self.heads = split_heads(decoder.heads, decoder.heads, self.size)
        self.layout = CacheLayout.of([FULL, Cross()] * decoder.layers)
        self.context = CacheShape(self.layout.groups, max_len, extensible)

    def own_heads(self, shape: StackShape, rank: int) -> range:
        return split_heads(shape.heads, shape.heads, self.size)[rank].kv

    def _kv_heads(self, rank: int) -> list[tuple[range, int]]:
        return [(self.heads[rank].kv, self.decoder.head_dim)] * len(self.layout.places)

    def kv_shapes(self, rank: int) -> list[tuple[int, int]]:
        return [(len(self.own_heads(s, rank)), s.head_dim) for s in (self.encoder, self.decoder)]

    def footprint(self, rank: int) -> Footprint:
        table, widest = (len(split_width(self.vocab_size, self.size)[rank]), self.hidden), 0
        tables = [EMBEDDING, OUTPUT_PROJECTION, EMBEDDING][: self._tables]
        matrices = [shape for name in tables for shape in named(name, table)]
        for name, shape, attentions in (("encoder", self.encoder, 1), ("decoder", self.decoder, 2)):
            attention = 4 * len(self.own_heads(shape, rank)) * shape.head_dim
            mlp = self._mlp_matrices * len(split_width(shape.mlp_width, self.size)[rank])
            matrices += named(name, (shape.layers * (attentions * attention + mlp), self.hidden))
            widest = max(widest, attention, 2 * mlp)
        return self._footprint(rank, matrices, 4 * self._plain, 4 * self.hidden + widest)

    def read_attention(
        self,
        slices: Slices,
        shape: StackShape,
        names: Sequence[str],
        *,
        cross: bool,
        bias: bool,
        scale: float,
        relative_bias: Tensor | None = None,
    ) -> StackAttention:
        """`names` are those of the query, key, value and output projections."""
        rank, heads = slices.division.rank, self.own_heads(shape, slices.division.rank)
        shares = [scaled(self.own_heads(shape, each), shape.head_dim) for each in range(self.size)]
        query, key, value = (Part(name, shares[-1].stop, shares[rank]) for name in names[:3])
        kv_head_of = torch.arange(len(heads), dtype=torch.int32, device=slices.kernels.device)
        causal = shape is self.decoder and not cross
        return StackAttention(
            slices.kernels,
            slices.outward(*([query] if cross else [query, key, value]), bias=bias),
            slices.outward(key, value, bias=bias) if cross else None,
            slices.inward(names[3], shares, bias=bias),
            AttentionSpec(
                kv_head_of, shape.head_dim, scale, causal=causal, relative_bias=relative_bias
            ),
        )

    def read_mlp(
        self,
        slices: Slices,
        shape: StackShape,
        names: Sequence[str],
        activate: Function,
        *,
        bias: bool,
    ) -> StackMlp:
        """`names` are those of the projections up, and then of the one down."""
        columns = split_width(shape.mlp_width, self.size)
        ups = [Part(name, shape.mlp_width, columns[slices.division.rank]) for name in names[:-1]]
        down = slices.inward(names[-1], columns, bias=bias)
        return StackMlp(slices.kernels, slices.outward(*ups, bias=bias), activate, down)


@dataclass(frozen=True)
class EncoderDecoder(TwoStageModel):
    encoder: Stack
    decoder: Stack
    head: Linear
    layout: CacheLayout
    kv_format: KvFormat
    vocabulary: VocabularySlice
    collective: Collective

    def attach(self, pool: Tensor, capacity: Capacity) -> None:
        def place(attention: StackAttention, layer: int) -> None:
            shape = (len(attention.spec.kv_head_of), attention.spec.head_dim, capacity.block_size)
            attention.cache = self.layout.view(pool, layer, *shape, self.kv_format)

        for layer, attention in enumerate(self.decoder.attentions):
            place(attention, layer)
            attention.group = self.layout.group_of(layer)
        # The encoder borrows the first cross-attention layer's place, which is filled after it.
        for attention in self.encoder.attentions:
            place(attention, 1)

    def states(self, step: DeviceStep) -> Tensor:
        if step.attached_ids is not None and step.attached is not None:
            encoded = self.encoder.leave(
                self._run(self.encoder, step.attached_ids, [step.attached])
            )
            for attention in self.decoder.attentions[1::2]:
                attention.remember(encoded, step.attached.slots)
        states = self._run(self.decoder, step.token_ids, step.batches)
        return self.decoder.leave(states[step.scored_rows])

    def logits(self, states: Tensor) -> Tensor | None:
        return self.vocabulary.logits(states, self.head)

    def _run(self, stack: Stack, token_ids: Tensor, batches: Sequence[Batch]) -> Tensor:
        x = stack.enter(self.vocabulary.embed(token_ids, stack.table), batches[0].positions)
        for norm, sublayer in stack.sublayers:
            x += sublayer(norm(x) if stack.norm_first else x, batches, self.collective)
            x = x if stack.norm_first else norm(x)
        return x
