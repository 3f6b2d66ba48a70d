"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from typing import Any

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan
from shoal.worker.models.sublayers.mixture import MixturePlan
from shoal.worker.models.sublayers.mlp import activation_named
from shoal.worker.models.sublayers.router import RouterPlan, RoutingRule


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        attention = llama.attention(config, index, window=config.sliding_window)
        experts = mixture(config, index, RouterPlan(rule(config)))
        return llama.pre_normed(config, index, attention, experts)

    return llama.decoder(config, layer)


def rule(config: PreTrainedConfig, **changes: Any) -> RoutingRule:
    return RoutingRule(config.num_local_experts, config.num_experts_per_tok, **changes)


def mixture(config: PreTrainedConfig, index: int, router: RouterPlan) -> MixturePlan:
    names = [f"layers.{index}.{name}" for name in ("block_sparse_moe", "mlp")]
    gate = activation_named(config.hidden_act)
    return MixturePlan(names, router, config.intermediate_size, gate, ("w1", "w3", "w2"))
