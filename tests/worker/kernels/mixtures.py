"""Random mixtures of experts, with every routing rule and every gate."""

from dataclasses import replace

import torch

from shoal.worker.formats.floats import Floats
from shoal.worker.kernels.bodies import Mixture
from shoal.worker.kernels.operands import ClampedGate, ExpertWeight
from shoal.worker.kernels.routing import RoutingRule

_SPREAD = torch.linspace(-1, 1, 21).roll(8)
RULES = {
    "softmax": RoutingRule(5, 2, normalize=False),
    "every expert": RoutingRule(3, 3),
    "biased groups": RoutingRule(
        21, 4, "sigmoid", scale=2.5, groups=7, kept_groups=2, shared=2, choice_bias=_SPREAD / 4
    ),
    "plain groups": RoutingRule(12, 3, groups=3, kept_groups=2),
    "gated shared expert": RoutingRule(18, 3, shared=1, shared_gate=True),
    "scales by expert": RoutingRule(21, 2, expert_scales=_SPREAD + 2),
    "weighed inputs": RoutingRule(4, 1, "sigmoid", False, shared=1, weighs_inputs=True),
}
GATES = ["silu", "gelu_tanh", ClampedGate(1.702, 0.7)]


def random_mixture(kernels, form, rule, gate="silu", hidden=40, inner=36, bias=False):
    """The same weights for any kernels. bfloat16 and float16 both hold them exactly."""
    random, count = torch.Generator().manual_seed(1), rule.routed + rule.shared

    def noise(*shape):
        return (16 * torch.randn(shape, generator=random)).round() / 128

    def stack(parts, outputs, inputs):
        experts = (
            ExpertWeight(
                [form.encode(noise(outputs, inputs)) for _ in range(parts)],
                noise(parts * outputs) if bias and index < rule.routed else None,
            )
            for index in range(count)
        )
        return kernels.pack_experts(count, experts)

    logits = rule.routed + rule.shared_gate
    router = Floats(kernels.dtype).encode(noise(logits, hidden))
    router = kernels.pack(router, noise(logits) if bias else None)
    tensors = {name: getattr(rule, name) for name in ("choice_bias", "expert_scales")}
    rule = replace(rule, **{k: v.to(kernels.device) for k, v in tensors.items() if v is not None})
    gate_up, down = stack(2, inner, hidden), stack(1, hidden, inner)
    return Mixture(router, rule, gate_up, gate, down, ([inner], [hidden]))


def assert_sound_choices(kernels, rule):
    """Ties go to the lower expert, and NaN or infinity still gets experts that exist."""
    mixture = random_mixture(kernels, Floats(kernels.dtype), replace(rule, choice_bias=None))
    x = torch.tensor([0, torch.nan, torch.inf])[:, None].repeat(1, 40)
    tied, *broken = kernels.route(
        x.to(kernels.device, kernels.dtype), mixture.router, mixture.rule
    ).experts.tolist()
    assert tied == [*range(rule.chosen), *range(rule.routed, rule.routed + rule.shared)]
    for experts in broken:
        assert len(set(experts) & set(range(rule.routed + rule.shared))) == rule.slots
