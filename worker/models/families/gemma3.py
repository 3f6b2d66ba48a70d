"""The text decoder of a Gemma 3 that also takes images."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shoal.worker.models.families import gemma3_text
from shoal.worker.models.sublayers.interface import Architecture

_LAYOUTS = (
    ("language_model.model.", "language_model.lm_head"),
    ("model.language_model.", "lm_head"),
    ("language_model.", "language_model.lm_head"),
)


def describe(config: PreTrainedConfig) -> Architecture:
    text = gemma3_text.describe(config.text_config)
    # transformers caps the logits of the text-only model alone.
    return replace(text, tied=config.tie_word_embeddings, logit_cap=None, layouts=_LAYOUTS)
