"""Two bodies that read the same hidden state, each between norms of its own, and are added."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from shoal.worker.kernels.fork import Fork, ForkBranch
from shoal.worker.kernels.interface import Body
from shoal.worker.models.sharding import Division
from shoal.worker.models.slices import Slices
from shoal.worker.models.sublayers.interface import BodyPlan, Needs, PoolPlaces, RmsNorm


class BranchPlan(NamedTuple):
    before: RmsNorm | None
    body: BodyPlan  # one that has no cache
    after: RmsNorm

    def load(self, slices: Slices) -> Callable[[PoolPlaces], ForkBranch]:
        before = self.before.load(slices) if self.before else None
        place, after = self.body.load(slices), self.after.load(slices)
        return lambda places: ForkBranch(before, place(places), after)


@dataclass(frozen=True, slots=True)
class ForkPlan(BodyPlan):
    first: BranchPlan
    second: BranchPlan

    def needs(self, hidden: int, division: Division) -> Needs:
        both = [branch.body.needs(hidden, division) for branch in (self.first, self.second)]
        return Needs(
            matrices=[shape for each in both for shape in each.matrices],
            activations=hidden + max(each.activations for each in both),
            plain_bytes=sum(each.plain_bytes for each in both),
            spare_bytes=max(each.spare_bytes for each in both),
        )

    def load(self, slices: Slices) -> Callable[[PoolPlaces], Body]:
        first, second = self.first.load(slices), self.second.load(slices)
        return lambda places: Fork(first(places), second(places))
