"""Granite: Llama with factors on the embedding, the scores, each update and the logits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama
from shoal.worker.models.sublayers.interface import Architecture, SublayerPlan


def describe(config: PreTrainedConfig) -> Architecture:
    return decoder(config, partial(llama.layer, config, scale=config.attention_multiplier))


def decoder(
    config: PreTrainedConfig, layer: Callable[[int], Sequence[SublayerPlan]], **changes: Any
) -> Architecture:
    return llama.decoder(
        config,
        lambda index: [replace(each, gain=config.residual_multiplier) for each in layer(index)],
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
        **changes,
    )
