"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and windows on some layers."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        window = llama.window_by_type(config, index)
        attention = llama.attention(config, index, window=window, bias=True)
        return llama.pre_normed(config, index, attention, llama.mlp(config, index))

    return llama.decoder(config, layer)
