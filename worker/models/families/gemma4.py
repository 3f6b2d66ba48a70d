"""The text decoder of a Gemma 4 that also takes images and sound."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models.families import gemma4_text
from shoal.worker.models.sublayers.interface import Architecture

_LAYOUTS = (("model.language_model.", "lm_head"), ("language_model.", "lm_head"))


def describe(config: PreTrainedConfig) -> Architecture:
    text = gemma4_text.describe(config.text_config)
    return replace(text, tied=config.tie_word_embeddings, layouts=_LAYOUTS)
