"""What encoders and pooled decoders have in common: lengths, memory and windows."""

from dataclasses import replace

import torch
from torch import Tensor

from shoal.engine.cache.kinds import FULL, Cross
from shoal.engine.cache.memory_plan import CacheShape, Footprint
from shoal.engine.errors import SetupError
from shoal.engine.pooling.recipe import Recipe
from shoal.engine.settings import EngineSettings
from shoal.worker.models.cache_layout import CacheLayout

_GROUPS = (FULL, Cross())  # of the token that stands for a text, and of the text
_HIDDEN = -1e30  # finite, so that a tile in which every key is hidden gives no NaN


def scratch_layout(layers: int) -> CacheLayout:
    """Each layer is done with its keys and values before the next, so all have one place."""
    return CacheLayout(_GROUPS, 1, ((1, 0),) * layers)


def scratch_shape(length: int) -> CacheShape:
    return CacheShape(_GROUPS, length, reads_once=True)


def text_length(recipe: Recipe, settings: EngineSettings, positions: int) -> int:
    if (settings.max_model_len or 0) > positions:
        raise SetupError(
            f"max_model_len is {settings.max_model_len}, but the model has positions for "
            f"{positions} tokens; lower --max-model-len or leave it unset"
        )
    return recipe.longest_text(settings, positions) or positions


def for_vectors(footprint: Footprint, recipe: Recipe, hidden: int) -> Footprint:
    """A scored row is a few copies of a vector, and not of a vocabulary's logits."""
    return replace(footprint, per_row=16 * max(recipe.width, hidden * len(recipe.modes)))


def window_bias(heads: int, radius: int, device: torch.device) -> Tensor:
    """An `AttentionSpec.relative_bias` that hides every key further away than `radius`."""
    bias = torch.zeros(heads, 2 * radius + 3, dtype=torch.float32, device="cpu")
    bias[:, [0, -1]] = _HIDDEN
    return bias.to(device)
