"""DeepSeek-V3 and Kimi K2: latent attention, with a few dense layers and then experts."""

import math
from collections.abc import Callable

from transformers import PreTrainedConfig

from shoal.worker.models.families import glm4_moe, llama
from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan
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
    def attention(index: int) -> LatentAttentionPlan:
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

    return llama.decoder(
        config, lambda i: llama.pre_normed(config, i, attention(i), feed_forward(i))
    )


def _score_scale(config: PreTrainedConfig) -> float:
    """YaRN's sharpening is of whole heads here, of which the rotary table reaches only a part."""
    rope, sharpening = config.rope_parameters, 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        sharpening += 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
    return sharpening**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)
