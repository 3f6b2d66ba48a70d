"""Phi-3 and Phi-4: projections that are stored joined, and heads that may rotate only in part."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan


def describe(config: PreTrainedConfig) -> Architecture:
    share = config.rope_parameters.get("partial_rotary_factor", 1.0)
    rotary = Rotary(int(llama.head_dim(config) * share))

    def layer(index: int) -> list[SublayerPlan]:
        attention = llama.attention(
            config, index, rotary=rotary, window=config.sliding_window, projections=["qkv_proj"]
        )
        mlp = llama.mlp(config, index, projections=["gate_up_proj"])
        return llama.pre_normed(config, index, attention, mlp)

    return llama.decoder(config, layer)
