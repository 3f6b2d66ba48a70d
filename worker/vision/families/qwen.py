"""Qwen3-VL and Qwen3.5: an image of any size, whose tokens rotate by their rows and columns."""

from typing import Any

from shoal.engine.images.markup import ImageLayout
from shoal.worker.vision.families.interface import Arrays, DecoderTraits, ImageFamily, TowerPass

_OLDER_NAMES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class QwenImages(ImageFamily):
    MODULES = ("visual",)
    ARGUMENTS = ("pixel_values", "image_grid_thw")

    @property
    def processor_name(self) -> tuple[str, str]:
        return "qwen2_vl", "Qwen2VL"

    @property
    def traits(self) -> DecoderTraits:
        text, is_vl = self.config.text_config, "_vl" in self.config.model_type
        usual = (24, 20, 20) if is_vl else (11, 11, 10)
        return DecoderTraits(
            deep_layers=len(self.vision.deepstack_visual_indexes) if is_vl else 0,
            rotary_sections=tuple(text.rope_parameters.get("mrope_section", usual)),
        )

    @property
    def max_tokens(self) -> int:
        """Rounding each side up can pass the most pixels, in a very narrow or small image."""
        size = self.processor.size
        least, most = (size[edge] // self._side**2 for edge in ("shortest_edge", "longest_edge"))
        return int(max(most, 2 * least + 1, (200 * most) ** 0.5 + 1))

    @property
    def patches_per_token(self) -> int:
        return int(self.vision.spatial_merge_size**2)

    @property
    def _side(self) -> int:
        """Of one token, in pixels."""
        return int(self.processor.patch_size * self.processor.merge_size)

    def settings_for(self, processor_class: Any) -> dict[str, Any]:
        """Either bound may be replaced alone, by either name. transformers prefers the older."""
        size = dict(processor_class.size)
        for values in (self.saved, self.overrides):
            given = [
                *(values.get("size") or {}).items(),
                *((n, values.get(n)) for n in _OLDER_NAMES),
            ]
            size |= {_OLDER_NAMES.get(name, name): x for name, x in given if x is not None}
        return super().settings_for(processor_class) | dict.fromkeys(_OLDER_NAMES) | {"size": size}

    def written(self, token: str, tokenizer: Any) -> str:
        return f"<|vision_start|>{token}<|vision_end|>"

    def layout(self, height: int, width: int, token: str, tokenizer: Any) -> ImageLayout:
        size, side = self.processor.size, self._side
        resized = self.module.smart_resize(
            height, width, side, size["shortest_edge"], size["longest_edge"]
        )
        rows, columns = (length // side for length in resized)
        return ImageLayout(token * rows * columns, rows * columns, (rows, columns))

    def passes(self, arrays: Arrays) -> list[TowerPass]:
        merge, passes, end = self.vision.spatial_merge_size, [], 0
        for grid in arrays["image_grid_thw"]:
            start, end = end, end + int(grid.prod())
            own = {"pixel_values": arrays["pixel_values"][start:end], "image_grid_thw": grid[None]}
            rows, columns = (grid[1:] // merge).tolist()
            passes.append(TowerPass(own, rows * columns, (rows, columns)))
        return passes
