"""Qwen3.5 and later: a delta net in most layers, and gated attention in the others."""

from collections.abc import Callable

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.attention import AttentionPlan
from shoal.worker.models.sublayers.convolution import Taps
from shoal.worker.models.sublayers.delta_net import DeltaNetPlan
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan, RmsNorm, SublayerPlan

LAYER_TYPES = ("full_attention", "linear_attention")
_LAYOUTS = (("model.", "lm_head"), ("model.language_model.", "lm_head"), ("", "lm_head"))

FeedForward = Callable[[PreTrainedConfig, int], BodyPlan]


def describe(
    config: PreTrainedConfig, feed_forward: FeedForward = llama.mlp, *, interleaved: bool = False
) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        is_full = config.layer_types[index] == "full_attention"
        mixer = attention(config, index) if is_full else _delta_net(config, index, interleaved)
        return llama.pre_normed(config, index, mixer, feed_forward(config, index), offset=1)

    final_norm = RmsNorm("norm", config.rms_norm_eps, offset=1)
    return llama.decoder(config, layer, LAYER_TYPES, final_norm=final_norm, layouts=_LAYOUTS)


def attention(config: PreTrainedConfig, index: int) -> AttentionPlan:
    return llama.attention(
        config,
        index,
        rotary=llama.partial_rotary(config),
        bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norms=llama.qk_norms(config, index, offset=1),
        gated=True,
    )


def _delta_net(config: PreTrainedConfig, index: int, interleaved: bool) -> DeltaNetPlan:
    name = f"layers.{index}.linear_attn"
    return DeltaNetPlan(
        name,
        config.linear_num_value_heads,
        config.linear_num_key_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        Taps(f"{name}.conv1d", config.linear_conv_kernel_dim, False, config.hidden_act),
        RmsNorm(f"{name}.norm", config.rms_norm_eps),
        interleaved,
    )
