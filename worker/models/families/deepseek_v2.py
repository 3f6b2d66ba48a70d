"""DeepSeek-V2-Lite: latent attention, and experts chosen by a plain softmax."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models.families import deepseek_v3, glm4_moe, llama
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan, NotCovered
from shoal.worker.models.sublayers.router import RouterPlan, RoutingRule


def describe(config: PreTrainedConfig) -> Architecture:
    if config.topk_method != "greedy" or config.mlp_bias:
        raise NotCovered("groups that count as their best expert, or biases in a shared expert")

    def feed_forward(index: int) -> BodyPlan:
        if index < config.first_k_dense_replace:
            return llama.mlp(config, index)
        rule = RoutingRule(config.n_routed_experts, config.num_experts_per_tok or 0)
        rule = replace(rule, normalize=False, scale=config.routed_scaling_factor)
        return glm4_moe.experts(config, index, RouterPlan(rule, float32=True))

    return deepseek_v3.decoder(config, feed_forward, turns_neighbours=True)
