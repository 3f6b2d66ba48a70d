"""Gemma 3: Gemma 2 with norms on each head in place of its cap, and a rotation for each window."""

from transformers import PreTrainedConfig

from shoal.worker.models.families import gemma2, llama
from shoal.worker.models.rotary import Rotary
from shoal.worker.models.sublayers.interface import Architecture


def describe(config: PreTrainedConfig) -> Architecture:
    return gemma2.decoder(
        config,
        lambda index: {
            "head_norms": llama.qk_norms(config, index, gemma2.NORM_OFFSET),
            "rotary": Rotary(config.head_dim, config.layer_types[index]),
        },
    )
