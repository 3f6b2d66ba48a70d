"""Qwen3.5 and later: a delta net in most layers, and gated attention in the others."""

from collections.abc import Callable

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.heads.mtp import MtpLayout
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


def describe_head(config: PreTrainedConfig, feed_forward: FeedForward = llama.mlp) -> MtpLayout:
    layer = llama.pre_normed(config, 0, attention(config, 0), feed_forward(config, 0), offset=1)
    embedding, state, final = (
        RmsNorm(name, config.rms_norm_eps, offset=1)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    )
    is_declared = bool(getattr(config, "mtp_num_hidden_layers", 1))  # Qwen3-Next does not say
    return MtpLayout(layer, embedding, state, "fc", final, is_declared, prefix="mtp.")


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
