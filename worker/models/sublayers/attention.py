"""Causal self-attention with grouped KV heads, divided among ranks by head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from shoal.engine.cache.kinds import attention_kind
from shoal.worker.kernels.bodies import Attention, SpanningNorm
from shoal.worker.kernels.interface import AttentionSpec, Body, Rotation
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

    def needs(self, hidden: int, division: Division) -> Needs:
        queries, kv = self._columns(division.size)
        own_queries, own_kv = len(queries[division.rank]), len(kv[division.rank])
        merge = division.merge_shape(hidden, queries)
        return Needs(
            matrices=[(own_queries + 2 * own_kv, hidden), merge],
            activations=2 * (own_queries + own_kv) + merge[1],
            cache=attention_kind(self.window),
            kv_width=own_kv,
            heads=split_heads(self.heads, self.kv_heads, division.size)[division.rank],
            rotary=self.rotary,
        )

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        rank, size, dim = slices.division.rank, slices.division.size, self.head_dim
        queries, kv = self._columns(size)
        heads = split_heads(self.heads, self.kv_heads, size)[rank]
        names = [f"{self.name}.{projection}" for projection in self.projections]
        qkv = slices.outward(*stacked(names, [queries, kv, kv], rank), bias=self.bias)
        output = slices.inward(f"{self.name}.o_proj", queries, bias=self.output_bias)
        kv_head_of = torch.tensor(heads.kv_head_of, dtype=torch.int32).to(slices.kernels.device)
        spec = AttentionSpec(kv_head_of, dim, self.scale, self.window, self.softcap)
        query_norm, key_norm, spanning = None, None, []
        if self.head_norms:
            query_norm, key_norm = (norm.load(slices, dim) for norm in self.head_norms)
        if self.spanning_norms:
            starts = (0, len(queries[rank]))
            each = zip(self.spanning_norms, (queries, kv), starts, strict=True)
            spanning = [_load_spanning(slices, *arguments) for arguments in each]

        def place(places: PoolPlaces) -> Body:
            table = places.rotary_table(self.rotary) if self.rotary else None
            rotation = Rotation(query_norm, key_norm, table)
            cache, group = places.cache(len(heads.kv), dim)
            return Attention(qkv, spanning, rotation, spec, cache, group, output)

        return place

    def _columns(self, ranks: int) -> tuple[list[range], list[range]]:
        """Each rank's columns of the queries, and of the keys or values."""
        heads, dim = split_heads(self.heads, self.kv_heads, ranks), self.head_dim
        return [scaled(own.queries, dim) for own in heads], [scaled(own.kv, dim) for own in heads]


def _load_spanning(slices: Slices, norm: RmsNorm, shares: list[range], column: int) -> SpanningNorm:
    widths = [len(share) * (share not in shares[:rank]) for rank, share in enumerate(shares)]
    loaded = norm.load(slices, sum(widths))
    return SpanningNorm(loaded, widths, shares[slices.division.rank], column)
