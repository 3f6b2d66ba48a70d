"""DeepSeek-V3 and Kimi K2: latent attention, with a few dense layers and then experts."""

import math
from collections.abc import Callable

from transformers import PreTrainedConfig

from shoal.worker.models.families import glm4_moe, llama
from shoal.worker.models.heads.mtp import MtpLayout
from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan, SublayerPlan
from shoal.worker.models.sublayers.latent_attention import LatentAttentionPlan

_INNER_EPS = 1e-6  # the norms within attention do not follow the config


def describe(config: PreTrainedConfig) -> Architecture:
    def feed_forward(index: int) -> BodyPlan:
        body = llama.mlp if index < config.first_k_dense_replace else glm4_moe.mixture
        return body(config, index)

    return decoder(config, feed_forward, turns_neighbours=bool(config.rope_interleave))


def decoder(
    config: PreTrainedConfig, feed_forward: Callable[[int], BodyPlan], *, turns_neighbours: bool
) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        own = attention(config, index, turns_neighbours=turns_neighbours)
        return llama.pre_normed(config, index, own, feed_forward(index))

    return llama.decoder(config, layer)


def describe_head(config: PreTrainedConfig) -> MtpLayout:
    index = config.num_hidden_layers
    own = attention(config, index, turns_neighbours=bool(config.rope_interleave))
    layer = llama.pre_normed(config, index, own, glm4_moe.mixture(config, index))
    return MtpLayout.after_last_layer(config, layer)


def attention(
    config: PreTrainedConfig, index: int, *, turns_neighbours: bool
) -> LatentAttentionPlan:
    return LatentAttentionPlan(
        f"layers.{index}.self_attn",
        config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent=config.kv_lora_rank,
        still=config.qk_nope_head_dim,
        rotary=Rotary(config.qk_rope_head_dim),
        value_dim=config.v_head_dim,
        scale=_score_scale(config),
        eps=_INNER_EPS,
        bias=config.attention_bias,
        turns_neighbours=turns_neighbours,
    )


def _score_scale(config: PreTrainedConfig) -> float:
    """YaRN's sharpening is of whole heads here, of which the rotary table reaches only a part."""
    rope, sharpening = config.rope_parameters, 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        sharpening += 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
    return sharpening**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)
