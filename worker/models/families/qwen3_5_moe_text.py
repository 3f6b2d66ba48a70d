"""Qwen3.5 with experts, and a shared one that has a gate of its own."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import qwen3_5_text
from shoal.worker.models.heads.mtp import MtpLayout
from shoal.worker.models.sublayers.interface import Architecture
from shoal.worker.models.sublayers.mixture import MixturePlan, SharedExpert
from shoal.worker.models.sublayers.mlp import activation_named
from shoal.worker.models.sublayers.router import RouterPlan, RoutingRule


def describe(config: PreTrainedConfig) -> Architecture:
    return qwen3_5_text.describe(config, mixture)


def describe_head(config: PreTrainedConfig) -> MtpLayout:
    return qwen3_5_text.describe_head(config, mixture)


def mixture(config: PreTrainedConfig, index: int, *, normalize: bool = True) -> MixturePlan:
    rule = RoutingRule(config.num_experts, config.num_experts_per_tok, normalize=normalize)
    return MixturePlan(
        [f"layers.{index}.mlp"],
        RouterPlan(rule, shared_gate="shared_expert_gate"),
        config.moe_intermediate_size,
        activation_named(config.hidden_act),
        shared=SharedExpert("shared_expert", config.shared_expert_intermediate_size),
    )
