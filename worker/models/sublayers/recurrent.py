"""What the delta net and Mamba-2 have in common. Ranks divide their heads as in attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from shoal.worker.kernels.bodies import Merge
from shoal.worker.kernels.interface import Body
from shoal.worker.kernels.operands import Convolution, Linear, Norm, Recurrence
from shoal.worker.kernels.recurrent_bodies import Recurrent
from shoal.worker.models.sharding import Division, Heads, scaled, split_heads
from shoal.worker.models.slices import Slices
from shoal.worker.models.sublayers.convolution import Taps
from shoal.worker.models.sublayers.interface import BodyPlan, Needs, PoolPlaces, RmsNorm, StatePart


@dataclass(frozen=True)
class RecurrentPlan(BodyPlan):
    name: str
    heads: int
    key_heads: int  # each serves several heads, and has a query too
    key_dim: int
    value_dim: int
    taps: Taps
    norm: RmsNorm

    def needs(self, hidden: int, division: Division) -> Needs:
        own = self._heads(division)
        values, channels = len(own.queries) * self.value_dim, self._channels(own)
        merge = division.merge_shape(hidden, self._value_columns(division.size))
        return Needs(
            matrices=[
                (channels + values + 2 * len(own.queries), hidden, f"{self.name}.{self._opening}"),
                (*merge, f"{self.name}.out_proj"),
            ],
            activations=channels + 2 * values + merge[1],
            plain_bytes=self.taps.num_bytes(channels) + 4 * merge[1],
            states=self._states(own),
        )

    @property
    def _opening(self) -> str:
        """The largest projection from the hidden state."""
        return "in_proj"

    @property
    def _widths(self) -> tuple[int, int]:
        """Of all the keys, which is that of the queries too, and of all the values."""
        return self.key_heads * self.key_dim, self.heads * self.value_dim

    def _shares(self, own: Heads) -> tuple[range, range]:
        """These heads' part of each."""
        return scaled(own.kv, self.key_dim), scaled(own.queries, self.value_dim)

    def _heads(self, division: Division) -> Heads:
        return split_heads(self.heads, self.key_heads, division.size)[division.rank]

    def _value_columns(self, ranks: int) -> list[range]:
        every = split_heads(self.heads, self.key_heads, ranks)
        return [self._shares(own)[1] for own in every]

    def _channels(self, own: Heads) -> int:
        keys, values = self._shares(own)
        return 2 * len(keys) + len(values)

    def _states(self, own: Heads) -> Sequence[StatePart]:
        keys, values = self._shares(own)
        memory = StatePart([(self.key_dim * self.value_dim, own.queries)])
        return self.taps.state(keys, keys, values), memory

    def _rule(self, slices: Slices) -> Recurrence:
        """The delta rule, which Mamba-2 changes."""
        own = self._heads(slices.division)
        log_rates, step_bias = (
            slices.floats(f"{self.name}.{name}", self.heads, own.queries)
            for name in ("A_log", "dt_bias")
        )
        key_head_of = torch.tensor(own.kv_head_of, dtype=torch.int32).to(log_rates.device)
        # In float64, as torch's float32 may round a head's rate by its place among the rank's.
        rates = -log_rates.double().exp().float()
        sizes = (len(own.kv), self.key_dim, self.value_dim)
        return Recurrence(key_head_of, *sizes, rates, step_bias, None)

    def _body(
        self, slices: Slices, parts: tuple[Linear, Convolution, Recurrence, Norm | None, Merge]
    ) -> Callable[[PoolPlaces], Body]:
        states = [part.floats for part in self._states(self._heads(slices.division))]
        return lambda places: Recurrent(*parts, *map(places.state, states))
