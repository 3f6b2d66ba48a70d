"""Experts that work on a narrower form of the hidden state, beside an MLP that sees all of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from shoal.worker.kernels.bodies import LatentMixture
from shoal.worker.kernels.interface import Body
from shoal.worker.models.sharding import Division
from shoal.worker.models.slices import Part, Slices
from shoal.worker.models.sublayers.interface import BodyPlan, Needs, PoolPlaces
from shoal.worker.models.sublayers.mixture import MixturePlan
from shoal.worker.models.sublayers.mlp import MlpPlan


@dataclass(frozen=True, slots=True)
class LatentMixturePlan(BodyPlan):
    """Every rank has both projections whole. They are as large as two experts or so."""

    name: str
    width: int
    experts: MixturePlan
    shared: MlpPlan

    def needs(self, hidden: int, division: Division) -> Needs:
        experts = self.experts.needs(self.width, division)
        shared = self.shared.needs(hidden, division)
        return replace(
            experts,
            matrices=[
                *experts.matrices,
                *shared.matrices,
                (self.width, hidden, f"{self.name}.fc1_latent_proj"),
                (hidden, self.width, f"{self.name}.fc2_latent_proj"),
            ],
            activations=hidden + max(experts.activations, shared.activations),
            plain_bytes=experts.plain_bytes + self.experts.router.most_bytes(hidden - self.width),
        )

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        inner, bias = replace(slices, hidden=self.width), self.shared.bias
        narrow, widen = (
            source.outward(Part(f"{self.name}.fc{n}_latent_proj", width, range(width)), bias=bias)
            for n, source, width in ((1, slices, self.width), (2, inner, slices.hidden))
        )
        experts, shared = self.experts.mixture(slices, self.width), self.shared.load(slices)
        return lambda places: LatentMixture(narrow, experts, widen, shared(places))
