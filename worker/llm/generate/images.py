"""Reads the tensors that a processor makes of images, and gives each prompt its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray

from shoal.engine.decoding.generation import Prompt
from shoal.engine.errors import InvalidRequest
from shoal.engine.images.placed import PlacedImage, image_digest, runs_of
from shoal.worker.models.interface import Tower
from shoal.worker.vision.families.interface import ImageFamily, TowerPass

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class ProcessedImages:
    """Making one takes its arguments out of `generate()`'s."""

    def __init__(
        self, arguments: dict[str, Any], config: Any, find_tower: Callable[[], Tower | None]
    ) -> None:
        types = _TOKEN_TYPES if getattr(config, "vision_config", None) is not None else ()
        # Without these, transformers keeps an image's tokens causal.
        given = [arguments.pop(name, None) for name in types]
        self._has_types = any(each is not None for each in given)
        self._family: ImageFamily | None = None
        self.passes: list[TowerPass] = []
        if arguments.get("pixel_values") is None:
            arguments.pop("pixel_values", None)
        elif tower := find_tower():
            self._family, self.passes = tower.family, _passes(arguments, tower.family)
        else:
            raise InvalidRequest(
                "pixel_values: not supported; this model runs with no vision tower"
            )

    def placed_in(self, prompts: list[Prompt]) -> list[Prompt]:
        """As in transformers, the images fill the batch's image tokens row by row."""
        if not (self.passes and self._family):
            return prompts
        token_id, rest = self._family.config.image_token_id, self.passes[::-1]
        is_bidirectional = self._family.traits.is_bidirectional and self._has_types
        placed = []
        for prompt in prompts:
            positions = [at for at, each in enumerate(prompt.token_ids) if each == token_id]
            images = []
            while rest and 0 < (count := rest[-1].num_tokens) <= len(positions):
                own, positions = positions[:count], positions[count:]
                images.append(_placed(rest.pop(), own, is_bidirectional))
            if positions:
                raise self._mismatch(prompts, token_id)
            placed.append(replace(prompt, inputs=replace(prompt.inputs, images=tuple(images))))
        if rest:
            raise self._mismatch(prompts, token_id)
        return placed

    def _mismatch(self, prompts: list[Prompt], token_id: int) -> InvalidRequest:
        found = [prompt.token_ids.count(token_id) for prompt in prompts]
        return InvalidRequest(
            f"pixel_values: its images take {[each.num_tokens for each in self.passes]} tokens, "
            f"but the rows of input_ids have {found} image tokens"
        )


def _passes(arguments: dict[str, Any], family: ImageFamily) -> list[TowerPass]:
    for name in family.ARGUMENTS:
        if arguments.get(name) is None:
            raise InvalidRequest(f"{name}: this model needs it beside pixel_values")
    try:
        passes = family.passes({name: _array(arguments.pop(name)) for name in family.ARGUMENTS})
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidRequest(
            f"pixel_values: it is not as the processor gives it: {error}"
        ) from None
    mask = arguments.pop("pixel_attention_mask", None)
    if mask is not None and ((seen := _array(mask)).any((-2, -1)) != seen.all((-2, -1))).any():
        raise InvalidRequest("pixel_attention_mask: not supported where it hides part of a tile")
    return passes


def _array(value: Any) -> NDArray[Any]:
    tensor = torch.as_tensor(value).detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _placed(tower_pass: TowerPass, positions: list[int], is_bidirectional: bool) -> PlacedImage:
    arrays, _, grid = tower_pass
    if len(runs := runs_of(positions)) > 1 and grid:
        raise InvalidRequest("input_ids: the tokens of one image must lie side by side")
    data = safetensors.numpy.save({name: np.ascontiguousarray(x) for name, x in arrays.items()})
    return PlacedImage(data, image_digest(data), runs, grid, is_bidirectional, is_processed=True)
