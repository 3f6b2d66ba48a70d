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
        own = self._heads(slices.division)
        parts = self._interleaved(own) if self.interleaved else self._end_to_end(own)
        opening = slices.outward(*parts, bias=False)
        convolution = self.taps.load(slices, *self._qkv(own))
        columns = self._value_columns(slices.division.size)
        output = slices.inward(f"{self.name}.out_proj", columns, bias=False)
        norm = self.norm.load(slices, self.value_dim)
        return self._body(slices, (opening, convolution, self._rule(slices), norm, output))

    @property
    def _opening(self) -> str:
        return "in_proj_qkvz" if self.interleaved else "in_proj_qkv"

    def _qkv(self, own: Heads) -> tuple[int, list[range]]:
        """The width of q, k and v end to end, and these heads' share of each."""
        (keys, values), (own_keys, own_values) = self._widths, self._shares(own)
        return 2 * keys + values, [own_keys, shifted(own_keys, keys), shifted(own_values, 2 * keys)]

    def _end_to_end(self, own: Heads) -> list[Part]:
        name, (width, shares) = f"{self.name}.in_proj", self._qkv(own)
        return [
            *(Part(f"{name}_qkv", width, share) for share in shares),
            Part(f"{name}_z", self._widths[1], self._shares(own)[1]),
            *(Part(f"{name}_{step}", self.heads, own.queries) for step in "ab"),
        ]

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
