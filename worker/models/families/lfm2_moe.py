"""LFM2 with experts after its first few layers."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import lfm2
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan
from shoal.worker.models.sublayers.mixture import MixturePlan
from shoal.worker.models.sublayers.router import RouterPlan, RoutingRule


def describe(config: PreTrainedConfig) -> Architecture:
    # transformers adds a millionth to the sum that it divides by, which is within rounding.
    rule = RoutingRule(
        config.num_experts,
        config.num_experts_per_tok,
        "sigmoid",
        config.norm_topk_prob,
        config.routed_scaling_factor,
    )
    router = RouterPlan(rule, choice_bias="expert_bias" if config.use_expert_bias else None)

    def feed_forward(index: int) -> BodyPlan:
        if index < config.num_dense_layers:
            return lfm2.mlp(index, config.intermediate_size)
        names = [f"layers.{index}.feed_forward"]
        return MixturePlan(names, router, config.moe_intermediate_size, "silu", ("w1", "w3", "w2"))

    return lfm2.decoder(config, feed_forward)
