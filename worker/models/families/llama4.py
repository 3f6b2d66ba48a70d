"""The text decoder of a Llama 4 that also takes images."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models.families import llama4_text
from shoal.worker.models.sublayers.interface import Architecture


def describe(config: PreTrainedConfig) -> Architecture:
    text = llama4_text.describe(config.text_config)
    return replace(
        text, layouts=[("language_model.model.", "language_model.lm_head"), *text.layouts]
    )
