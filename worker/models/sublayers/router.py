"""The router of a mixture. Every rank has all of it, in floats, whatever the weight format."""

from dataclasses import dataclass, replace

import torch

from shoal.engine.errors import SetupError
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.interface import join
from shoal.worker.kernels.operands import Linear
from shoal.worker.kernels.routing import RoutingRule
from shoal.worker.models.slices import Part, Slices

__all__ = ["RouterPlan", "RoutingRule"]  # a family imports nothing from the kernels


@dataclass(frozen=True, slots=True)
class RouterPlan:
    """Tensor names are relative to the mixture's."""

    rule: RoutingRule  # without its tensors, which the names below stand for
    name: str = "gate"
    bias: bool = False
    float32: bool = False  # whether the weight keeps that width in a narrower model
    choice_bias: str | None = None
    expert_scales: str | None = None
    shared_gate: str | None = None  # a projection to one logit

    def __post_init__(self) -> None:
        rule = self.rule
        size, left_over = divmod(rule.routed, max(rule.groups, 1))
        if rule.is_grouped and (left_over or size < 2):
            raise SetupError(f"{rule.routed} experts cannot form {rule.groups} groups of 2 or more")
        eligible = size * rule.kept_groups if rule.is_grouped else rule.routed
        if not 0 < rule.chosen <= eligible:
            raise SetupError(f"a token cannot go to {rule.chosen} of {eligible} experts")

    def most_bytes(self, hidden: int) -> int:
        return 4 * hidden * (self.rule.routed + bool(self.shared_gate))

    def load(self, slices: Slices) -> tuple[Linear, RoutingRule]:
        floats = Floats(torch.float32 if self.float32 else slices.kernels.dtype)
        count = self.rule.routed
        named = ((self.name, count), (self.shared_gate, 1))
        parts = [slices.stored(Part(name, n, range(n))) for name, n in named if name]
        matrices = [floats.encode(slices.weights.read(part.name, part.shape)) for part in parts]
        bias = slices.vector(f"{self.name}.bias", count) if self.bias else None
        if bias is not None and self.shared_gate:
            bias = torch.cat([bias, bias.new_zeros(1)])
        return slices.adapt(slices.kernels.pack(join(matrices), bias), *parts), replace(
            self.rule,
            shared_gate=bool(self.shared_gate),
            choice_bias=slices.floats(self.choice_bias, count) if self.choice_bias else None,
            expert_scales=slices.floats(self.expert_scales, count) if self.expert_scales else None,
        )
