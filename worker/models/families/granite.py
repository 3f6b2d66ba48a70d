"""Granite: Llama with factors on the embedding, the scores, each update and the logits."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan


def describe(config: PreTrainedConfig) -> Architecture:
    def layer(index: int) -> list[SublayerPlan]:
        sublayers = llama.layer(config, index, scale=config.attention_multiplier)
        return [replace(sublayer, gain=config.residual_multiplier) for sublayer in sublayers]

    return llama.decoder(
        config,
        layer,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
