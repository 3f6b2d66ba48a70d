"""The gated delta net."""

from collections.abc import Callable
from dataclasses import dataclass

from shoal.worker.kernels.interface import Body
from shoal.worker.models.sharding import Heads, scaled, shifted
from shoal.worker.models.slices import Part, Slices
from shoal.worker.models.sublayers.interface import PoolPlaces
from shoal.worker.models.sublayers.recurrent import RecurrentPlan


@dataclass(frozen=True)
class DeltaNetPlan(RecurrentPlan):
    interleaved: bool = False  # whether its projections are stored key head by key head

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        own, name = self._heads(slices.division), self.name
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        own_keys, own_values = scaled(own.kv, self.key_dim), scaled(own.queries, self.value_dim)
        channels = [own_keys, shifted(own_keys, keys), shifted(own_values, 2 * keys)]
        parts = [
            *(Part(f"{name}.in_proj_qkv", 2 * keys + values, share) for share in channels),
            Part(f"{name}.in_proj_z", values, own_values),
            *(Part(f"{name}.in_proj_{step}", self.heads, own.queries) for step in "ab"),
        ]
        opening = slices.outward(*self._interleaved(own) if self.interleaved else parts, bias=False)
        convolution = self.taps.load(slices, 2 * keys + values, channels)
        columns = self._value_columns(slices.division.size)
        output = slices.inward(f"{name}.out_proj", columns, bias=False)
        norm = self.norm.load(slices, self.value_dim)
        return self._body(slices, (opening, convolution, self._rule(slices), norm, output))

    @property
    def _opening(self) -> str:
        return "in_proj_qkvz" if self.interleaved else "in_proj_qkv"

    def _interleaved(self, own: Heads) -> list[Part]:
        """One weight has each key head's q, k, v and z, and another has its b and a."""
        group, dim = self.heads // self.key_heads, self.key_dim
        first = own.queries.start % group
        served = range(first, first + min(len(own.queries), group))
        values = shifted(scaled(served, self.value_dim), 2 * dim)
        wide = [range(dim), range(dim, 2 * dim), values, shifted(values, group * self.value_dim)]
        stored = [
            ("qkvz", 2 * (dim + group * self.value_dim), wide),
            ("ba", 2 * group, [shifted(served, group), served]),
        ]
        return [
            Part(f"{self.name}.in_proj_{name}", self.key_heads * size, shifted(share, head * size))
            for name, size, shares in stored
            for share in shares
            for head in own.kv
        ]
