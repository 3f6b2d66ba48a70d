"""Mamba-2. Its C, B and x are the recurrence's queries, keys and values, and a group a key head."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from shoal.worker.kernels.bodies import GroupedNorm, Merge
from shoal.worker.kernels.interface import Body
from shoal.worker.kernels.operands import Norm
from shoal.worker.models.sharding import Division, shifted
from shoal.worker.models.slices import Part, Slices
from shoal.worker.models.sublayers.interface import Needs, PoolPlaces
from shoal.worker.models.sublayers.recurrent import RecurrentPlan


@dataclass(frozen=True)
class MambaPlan(RecurrentPlan):
    bias: bool = False
    step_limits: tuple[float, float] | None = None

    def needs(self, hidden: int, division: Division) -> Needs:
        return super().needs(hidden, self._with_whole_groups(division))

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        own = self._heads(slices.division)
        (keys, values), (own_keys, own_values) = self._widths, self._shares(own)
        # The convolution has x, B and C. The projection has the gates, those three, and the steps.
        channels = [shifted(own_keys, values + keys), shifted(own_keys, values), own_values]
        first_step = 2 * (values + keys)
        rows = [shifted(share, values) for share in channels]
        rows += [own_values, shifted(own.queries, first_step)]
        parts = [Part(f"{self.name}.in_proj", first_step + self.heads, share) for share in rows]
        opening = slices.outward(*parts, bias=self.bias)
        convolution = self.taps.load(slices, values + 2 * keys, channels)
        least, most = self.step_limits or (0.0, math.inf)
        skip = slices.floats(f"{self.name}.D", self.heads, own.queries)
        rule = replace(self._rule(slices), skip=skip, step_limits=(least, most))
        return self._body(slices, (opening, convolution, rule, None, self._output(slices)))

    def _with_whole_groups(self, division: Division) -> Division:
        """The norm spans a group, so ranks that divide one have to gather it."""
        return replace(division, exact=division.exact or division.size > self.key_heads)

    def _output(self, slices: Slices) -> Merge:
        division = self._with_whole_groups(slices.division)
        columns, width = self._value_columns(division.size), self._widths[1]
        share = None if division.exact else columns[division.rank]
        weight = slices.vector(f"{self.norm.name}.weight", width, share).float()
        plain = Norm(torch.ones_like(weight[: width // self.key_heads]), self.norm.eps)
        inward = replace(slices, division=division).inward
        output = inward(f"{self.name}.out_proj", columns, bias=self.bias)
        return replace(output, norm=GroupedNorm(plain, weight))
