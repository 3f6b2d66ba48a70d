"""A gated MLP, divided among ranks by its inner columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shoal.worker.kernels.bodies import Mlp
from shoal.worker.kernels.interface import Activation, Body
from shoal.worker.models.sharding import Division, split_width
from shoal.worker.models.slices import Slices, stacked
from shoal.worker.models.sublayers.interface import BodyPlan, Needs, NotCovered, PoolPlaces

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise NotCovered(f"the activation {name!r}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True, slots=True)
class MlpPlan(BodyPlan):
    name: str
    width: int
    activation: str  # by transformers' name
    projections: Sequence[str] = ("gate_proj", "up_proj")  # or one that holds both
    bias: bool = False

    def __post_init__(self) -> None:
        activation_named(self.activation)

    def needs(self, hidden: int, division: Division) -> Needs:
        columns = split_width(self.width, division.size)
        own, merge = len(columns[division.rank]), division.merge_shape(hidden, columns)
        return Needs(matrices=[(2 * own, hidden), merge], activations=2 * own + merge[1])

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        columns = split_width(self.width, slices.division.size)
        names = [f"{self.name}.{projection}" for projection in self.projections]
        gate, up = stacked(names, [columns, columns], slices.division.rank)
        mlp = Mlp(
            slices.gated(gate, up, bias=self.bias),
            activation_named(self.activation),
            slices.inward(f"{self.name}.down_proj", columns, bias=self.bias),
        )
        return lambda _: mlp
