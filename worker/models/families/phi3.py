"""Phi-3 and Phi-4: projections that are stored joined, and heads that may rotate only in part."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan


def describe(config: PreTrainedConfig) -> Architecture:
    rotary = llama.partial_rotary(config)

    def layer(index: int) -> list[SublayerPlan]:
        attention = llama.attention(
            config, index, rotary=rotary, window=config.sliding_window, projections=["qkv_proj"]
        )
        mlp = llama.mlp(config, index, projections=["gate_up_proj"])
        return llama.pre_normed(config, index, attention, mlp)

    return llama.decoder(config, layer)
