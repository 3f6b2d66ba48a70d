"""Qwen3 MoE: Qwen3 with experts in some or all layers, and one window for every layer."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama, mixtral
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan, SublayerPlan
from shoal.worker.models.sublayers.mixture import MixturePlan
from shoal.worker.models.sublayers.mlp import activation_named
from shoal.worker.models.sublayers.router import RouterPlan


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        attention = llama.attention(
            config,
            index,
            window=config.sliding_window,
            bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norms=llama.qk_norms(config, index),
        )
        return llama.pre_normed(config, index, attention, _feed_forward(config, index))

    return llama.decoder(config, layer)


def is_dense(config: PreTrainedConfig, index: int) -> bool:
    is_skipped = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    return bool(is_skipped or not config.num_experts)


def _feed_forward(config: PreTrainedConfig, index: int) -> BodyPlan:
    if is_dense(config, index):
        return llama.mlp(config, index)
    router = RouterPlan(mixtral.rule(config, normalize=config.norm_topk_prob))
    gate = activation_named(config.hidden_act)
    return MixturePlan([f"layers.{index}.mlp"], router, config.moe_intermediate_size, gate)
