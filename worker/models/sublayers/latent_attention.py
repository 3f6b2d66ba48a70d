"""DeepSeek's latent attention. Ranks divide the heads, and each keeps the whole, small cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from shoal.engine.cache.kinds import FULL
from shoal.engine.errors import SetupError
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.interface import Patchwork, join
from shoal.worker.kernels.interface import Body
from shoal.worker.kernels.latent import LatentAttention
from shoal.worker.kernels.low_rank.sites import StoredPart
from shoal.worker.kernels.operands import (
    AttentionSpec,
    ExpertStack,
    ExpertWeight,
    LatentRotation,
    Linear,
    Norm,
)
from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sharding import Division, named, scaled, split_heads
from shoal.worker.models.slices import Part, Slices
from shoal.worker.models.sublayers.interface import BodyPlan, Needs, PoolPlaces, RmsNorm


@dataclass(frozen=True, slots=True)
class LatentAttentionPlan(BodyPlan):
    name: str
    heads: int
    query_rank: int | None  # None if queries come straight from the hidden state
    latent: int
    still: int  # the elements of a query head before those that turn
    rotary: Rotary
    value_dim: int
    scale: float
    eps: float  # of the norms of the latent and of the low-rank queries
    bias: bool = False
    turns_neighbours: bool = False

    def __post_init__(self) -> None:
        if self.latent % 2 or self.rotary.width % 2 or min(self.latent, self.rotary.width) <= 0:
            raise SetupError(
                "latent attention needs a latent and a rotary key of even, positive sizes, not "
                f"{self.latent} and {self.rotary.width}"
            )

    @property
    def _query_dim(self) -> int:
        return self.still + self.rotary.width

    @property
    def _key_dim(self) -> int:
        return self.latent + self.rotary.width

    def needs(self, hidden: int, division: Division) -> Needs:
        heads = split_heads(self.heads, 1, division.size)[division.rank]
        count, rank = len(heads.queries), self.query_rank
        queries, merge = count * self._query_dim, self._columns(division.size)
        matrices = [
            ((rank or queries) + self._key_dim, hidden),
            (count * self.value_dim, self.latent),
        ]
        output = division.merge_shape(hidden, merge)
        return Needs(
            matrices=named(
                f"{self.name}.kv_b_proj", *matrices, *[(queries, rank or 0)] * bool(rank)
            )
            + named(f"{self.name}.o_proj", output),
            activations=matrices[0][0] + queries + count * self._key_dim + output[1],
            cache=FULL,
            kv_shape=(1, self._key_dim),
            kv_module=self.name,
            has_values=False,
            heads=heads,
            rotary=self.rotary,
            float_elements=count * self.latent * self.still,
        )

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        inside, division = replace(slices, prefix=f"{slices.prefix}{self.name}."), slices.division
        heads = split_heads(self.heads, 1, division.size)[division.rank].queries
        opening, query_up = self._load_opening(inside, heads)
        into_latent, out_of_latent = self._load_heads(inside, heads)
        norm = RmsNorm("kv_a_layernorm", self.eps).load(inside, self.latent)
        output = inside.inward("o_proj", self._columns(division.size), bias=self.bias)
        kv_head_of = torch.zeros(len(heads), dtype=torch.int32, device=slices.kernels.device)
        spec = AttentionSpec(kv_head_of, self._key_dim, self.scale, latent=self.latent)

        def place(places: PoolPlaces) -> Body:
            rotation = LatentRotation(norm, places.rotary_table(self.rotary))
            cache, group = places.cache(kv_heads=1)
            return LatentAttention(
                opening, query_up, into_latent, out_of_latent, rotation, spec, cache, group, output
            )

        return place

    def _columns(self, ranks: int) -> list[range]:
        return [scaled(own.queries, self.value_dim) for own in split_heads(self.heads, 1, ranks)]

    def _load_opening(
        self, slices: Slices, heads: range
    ) -> tuple[Linear, tuple[Norm, Linear] | None]:
        rank, dim = self.query_rank, self._query_dim
        queries = Part("q_b_proj" if rank else "q_proj", self.heads * dim, scaled(heads, dim))
        key = Part("kv_a_proj_with_mqa", self._key_dim, range(self._key_dim))
        query_order, key_order = self._order(len(heads), dim), self._order(1, self._key_dim)
        if not rank:
            order = torch.cat([query_order, len(query_order) + key_order])
            matrix = join([slices.rows(queries), slices.rows(key)]).rows(order)
            bias = None
            if self.bias:  # these queries have none
                own = slices.biases(key)
                bias = torch.cat([own.new_zeros(len(query_order)), own])[order]
            parts = map(slices.stored, (queries, key))
            return slices.adapt(slices.kernels.pack(matrix, bias), *parts, order=order), None
        order = torch.cat([torch.arange(rank, device="cpu"), rank + key_order])
        low_rank = Part("q_a_proj", rank, range(rank))
        return slices.outward(low_rank, key, bias=self.bias, order=order), (
            RmsNorm("q_a_layernorm", self.eps).load(slices, rank),
            replace(slices, hidden=rank).outward(queries, bias=False, order=query_order),
        )

    def _order(self, heads: int, dim: int) -> Tensor:
        """The kernels turn halves, and scores do not mind an order that queries and keys share."""
        outputs = torch.arange(heads * dim, device="cpu").view(heads, dim)
        still, turning = outputs.tensor_split([dim - self.rotary.width], 1)
        if self.turns_neighbours:
            return torch.cat([still, turning[:, ::2], turning[:, 1::2]], 1).flatten()
        return outputs.flatten()

    def _load_heads(self, slices: Slices, heads: range) -> tuple[ExpertStack, ExpertStack]:
        """The keys' half is used transposed, where a format's scales would not fit. It is small,
        and stays in floats."""
        both, floats = self.still + self.value_dim, Floats(slices.kernels.dtype)
        part = Part("kv_b_proj", self.heads * both, scaled(heads, both))
        stored = replace(slices, hidden=self.latent).rows(part)
        starts = range(0, len(part.share), both)
        if isinstance(stored, Patchwork):
            stored = floats.encode(stored.decode(floats.dtype))
        keys = (stored.rows(slice(at, at + self.still)).decode(floats.dtype) for at in starts)
        values = (stored.rows(slice(at + self.still, at + both)) for at in starts)
        pack, whole = slices.kernels.pack_experts, replace(slices, hidden=self.latent).stored(part)

        def of_head(head: int, own: slice, is_transposed: bool) -> list[StoredPart]:
            rows = whole.rows[head * both : (head + 1) * both][own]
            return [whole._replace(rows=rows, is_transposed=is_transposed)]

        into = pack(len(heads), (ExpertWeight([floats.encode(key.t())]) for key in keys))
        out_of = pack(len(heads), (ExpertWeight([value]) for value in values))
        return (
            slices.adapt_stack(into, partial(of_head, own=slice(self.still), is_transposed=True)),
            slices.adapt_stack(
                out_of, partial(of_head, own=slice(self.still, None), is_transposed=False)
            ),
        )
