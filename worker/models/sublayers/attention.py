"""Causal self-attention with grouped KV heads, divided among ranks by head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.engine.cache.kinds import attention_kind
from shoal.worker.kernels.bodies import Attention, SpanningNorm
from shoal.worker.kernels.interface import Body
from shoal.worker.kernels.operands import AttentionSpec, Rotation
from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sharding import Division, scaled, split_heads
from shoal.worker.models.slices import Slices, stacked
from shoal.worker.models.sublayers.interface import BodyPlan, Needs, PoolPlaces, RmsNorm


@dataclass(frozen=True, slots=True)
class AttentionPlan(BodyPlan):
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None
    window: int | None = None
    softcap: float | None = None
    projections: Sequence[str] = ("q_proj", "k_proj", "v_proj")  # or one that holds all three
    bias: bool = False
    output_bias: bool = False
    head_norms: tuple[RmsNorm, RmsNorm] | None = None  # of each query head, and each key head
    spanning_norms: tuple[RmsNorm, RmsNorm] | None = None  # of all the queries, and all the keys
    sinks: bool = False
    chunked: bool = False  # as in `AttentionSpec`; it caches as a window, which holds a chunk
    query_growth: tuple[int, float] | None = None  # as in `Rotation`
    turns_neighbours: bool = False  # whether element 2i of a head turns with element 2i + 1
    gated: bool = False  # whether each head of the query projection is followed by an output gate
    output: str = "o_proj"
    value_norm: RmsNorm | None = None  # of each head, with the `eps` of `head_norms`
    kv_from: int | None = None  # the layer whose KV it reads, having no keys or values of its own
    stores_alone: bool = False  # whether it often writes KV without attending, as a draft head does

    def needs(self, hidden: int, division: Division) -> Needs:
        queries, kv = self._columns(division.size)
        own_queries, own_kv = len(queries[division.rank]), len(kv[division.rank]) * self._stores_kv
        merge = division.merge_shape(hidden, queries)
        opening = own_queries * (1 + self.gated) + 2 * own_kv
        return Needs(
            matrices=[
                (opening, hidden, f"{self.name}.{self.projections[0]}"),
                (*merge, f"{self.name}.{self.output}"),
                *[(2 * own_kv, hidden, f"{self.name}.{self.projections[-1]}")] * self.stores_alone,
            ],
            activations=2 * (own_queries + own_kv + self.gated * own_queries) + merge[1],
            cache=attention_kind(self.window) if self._stores_kv else None,
            kv_shape=(own_kv // self.head_dim, self.head_dim),
            kv_module=self.name,
            heads=split_heads(self.heads, self.kv_heads, division.size)[division.rank],
            rotary=self.rotary,
        )

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        rank, size, dim = slices.division.rank, slices.division.size, self.head_dim
        queries, kv = self._columns(size)
        heads = split_heads(self.heads, self.kv_heads, size)[rank]
        names = [f"{self.name}.{projection}" for projection in self.projections]
        order = (
            _neighbours_apart(len(heads.queries), len(heads.kv), dim)
            if self.turns_neighbours
            else None
        )
        asked = [scaled(share, 1 + self.gated) for share in queries]
        gates = len(queries[rank]) * self.gated
        if gates:
            order = _gates_last(len(heads.queries), len(heads.kv), dim)
        parts = stacked(names, [asked, kv, kv], rank)[: 3 if self._stores_kv else 1]
        qkv = slices.outward(*parts, bias=self.bias, order=order)
        kv_alone = None
        if self.stores_alone:
            order = _neighbours_apart(0, len(heads.kv), dim) if self.turns_neighbours else None
            kv_alone = slices.outward(*parts[1:], bias=self.bias, order=order)
        output = slices.inward(f"{self.name}.{self.output}", queries, bias=self.output_bias)
        kv_head_of = torch.tensor(heads.kv_head_of, dtype=torch.int32).to(slices.kernels.device)
        sinks = None
        if self.sinks:
            sinks = slices.vector(f"{self.name}.sinks", self.heads, heads.queries).float()
        spec = AttentionSpec(
            kv_head_of, dim, self.scale, self.window, self.softcap, sinks, chunked=self.chunked
        )
        query_norm, key_norm, spanning = None, None, []
        if self.head_norms:
            query_norm = self.head_norms[0].load(slices, dim)
            key_norm = self.head_norms[1].load(slices, dim) if self._stores_kv else None
        value_norm = self.value_norm.load(slices, dim) if self.value_norm else None
        if self.spanning_norms:
            starts = (0, len(queries[rank]))
            each = zip(self.spanning_norms, (queries, kv), starts, strict=True)
            spanning = [_load_spanning(slices, *arguments) for arguments in each]

        def place(places: PoolPlaces) -> Body:
            table = places.rotary_table(self.rotary) if self.rotary else None
            rotation = Rotation(
                query_norm, key_norm, table, self.query_growth, value_norm, self._stores_kv
            )
            cache, group = places.cache(len(heads.kv), self.kv_from)
            return Attention(qkv, spanning, rotation, spec, cache, group, output, gates, kv_alone)

        return place

    @property
    def _stores_kv(self) -> bool:
        return self.kv_from is None

    def _columns(self, ranks: int) -> tuple[list[range], list[range]]:
        """Each rank's columns of the queries, and of the keys or values."""
        heads, dim = split_heads(self.heads, self.kv_heads, ranks), self.head_dim
        return [scaled(own.queries, dim) for own in heads], [scaled(own.kv, dim) for own in heads]


def _neighbours_apart(heads: int, kv_heads: int, dim: int) -> Tensor:
    """The kernels turn a head's halves. Scores do not mind an order that queries and keys share.

    This is right for a head that turns whole, and whose norm has no weight.
    """
    outputs = torch.arange((heads + 2 * kv_heads) * dim, device="cpu").view(-1, dim // 2, 2)
    turning, values = outputs.tensor_split([heads + kv_heads])
    return torch.cat([turning.mT.flatten(), values.flatten()])


def _gates_last(heads: int, kv_heads: int, dim: int) -> Tensor:
    outputs = torch.arange(2 * (heads + kv_heads) * dim, device="cpu").view(-1, dim)
    paired, kv = outputs.tensor_split([2 * heads])
    return torch.cat([paired[::2], kv, paired[1::2]]).flatten()


def _load_spanning(slices: Slices, norm: RmsNorm, shares: list[range], column: int) -> SpanningNorm:
    widths = [len(share) * (share not in shares[:rank]) for rank, share in enumerate(shares)]
    loaded = norm.load(slices, sum(widths))
    return SpanningNorm(loaded, widths, shares[slices.division.rank], column)
