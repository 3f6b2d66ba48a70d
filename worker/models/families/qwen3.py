"""Qwen3: a norm on each head of the queries and keys, and windows on some layers."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        attention = llama.attention(
            config,
            index,
            window=llama.window_by_type(config, index),
            bias=config.attention_bias,
            output_bias=config.attention_bias,
            head_norms=llama.qk_norms(config, index),
        )
        return llama.pre_normed(config, index, attention, llama.mlp(config, index))

    return llama.decoder(config, layer)
