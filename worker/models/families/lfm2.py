"""LFM2: a short convolution in most layers, and attention in the others."""

from collections.abc import Callable

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.convolution import ShortConvolutionPlan, Taps
from shoal.worker.models.sublayers.interface import Architecture, BodyPlan, RmsNorm, SublayerPlan
from shoal.worker.models.sublayers.mlp import MlpPlan


def describe(config: PreTrainedConfig) -> Architecture:
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if (factor := config.block_ffn_dim_multiplier) is not None:
            width = -(-int(factor * width) // config.block_multiple_of) * config.block_multiple_of
    return decoder(config, lambda index: mlp(index, width))


def decoder(config: PreTrainedConfig, feed_forward: Callable[[int], BodyPlan]) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(f"layers.{index}.{name}", config.norm_eps)

        mixer: BodyPlan
        if config.layer_types[index] == "conv":
            taps = Taps(f"layers.{index}.conv.conv", config.conv_L_cache, config.conv_bias)
            mixer = ShortConvolutionPlan(f"layers.{index}.conv", taps, config.conv_bias)
        else:
            norms = [norm(f"self_attn.{side}_layernorm") for side in "qk"]
            mixer = llama.attention(config, index, head_norms=norms, output="out_proj")
        return [
            SublayerPlan(norm("operator_norm"), mixer),
            SublayerPlan(norm("ffn_norm"), feed_forward(index)),
        ]

    final_norm = RmsNorm("embedding_norm", config.norm_eps)
    return llama.decoder(config, layer, ("full_attention", "conv"), final_norm=final_norm)


def mlp(index: int, width: int) -> MlpPlan:
    return MlpPlan(f"layers.{index}.feed_forward", width, "silu", ("w1", "w3"), down="w2")
