"""An MLP, divided among ranks by its inner columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shoal.worker.kernels.bodies import Mlp
from shoal.worker.kernels.interface import Body
from shoal.worker.kernels.operands import Activation, num_factors
from shoal.worker.models.sharding import Division, split_width
from shoal.worker.models.slices import Slices, stacked
from shoal.worker.models.sublayers.interface import BodyPlan, Needs, NotCovered, PoolPlaces

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "relu2": "relu2",
    "swish": "silu",
    "gelu_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_named(name: str, *, gated: bool = True) -> Activation:
    if name not in _ACTIVATIONS or num_factors(_ACTIVATIONS[name]) != 1 + gated:
        raise NotCovered(f"the activation {name!r}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True, slots=True)
class MlpPlan(BodyPlan):
    name: str
    width: int
    activation: str  # by transformers' name
    projections: Sequence[str] = ("gate_proj", "up_proj")  # or one that holds both
    bias: bool = False
    down: str = "down_proj"
    gated: bool = True

    def __post_init__(self) -> None:
        activation_named(self.activation, gated=self.gated)

    def needs(self, hidden: int, division: Division) -> Needs:
        columns = split_width(self.width, division.size)
        own, merge = len(columns[division.rank]), division.merge_shape(hidden, columns)
        return Needs(
            matrices=[
                (own * (1 + self.gated), hidden, f"{self.name}.{self.projections[-1]}"),
                (*merge, f"{self.name}.{self.down}"),
            ],
            activations=2 * own + merge[1],
        )

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        columns = split_width(self.width, slices.division.size)
        names = [f"{self.name}.{projection}" for projection in self.projections]
        parts = stacked(names, [columns] * (1 + self.gated), slices.division.rank)
        mlp = Mlp(
            (slices.gated if self.gated else slices.outward)(*parts, bias=self.bias),
            activation_named(self.activation, gated=self.gated),
            slices.inward(f"{self.name}.{self.down}", columns, bias=self.bias),
        )
        return lambda _: mlp
