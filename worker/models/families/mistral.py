"""Mistral: Llama with no biases, and one window for every layer."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        attention = llama.attention(config, index, window=config.sliding_window)
        return llama.pre_normed(config, index, attention, llama.mlp(config, index))

    return llama.decoder(config, layer)
