"""SmolVLM and Idefics 3: square tiles, each under its name, and then the whole image as one."""

from typing import Any

from shoal.engine.images.markup import ImageLayout
from shoal.worker.vision.families.interface import Arrays, ImageFamily, TowerPass

_EDGE = "<fake_token_around_image>"


class SmolVlmImages(ImageFamily):
    MODULES = ("vision_model", "connector")
    ARGUMENTS = ("pixel_values",)

    @property
    def processor_name(self) -> tuple[str, str]:
        kind = self.config.model_type
        return kind, "SmolVLM" if kind == "smolvlm" else "Idefics3"

    @property
    def pass_tokens(self) -> int:
        patches = (self.vision.image_size // self.vision.patch_size) ** 2
        return int(patches // self.patches_per_token)

    @property
    def max_tokens(self) -> int:
        rows, columns = self._tiles(1, 1)
        return self.pass_tokens * (rows * columns + 1)

    @property
    def patches_per_token(self) -> int:
        return int(self.config.scale_factor**2)

    def layout(self, height: int, width: int, token: str, tokenizer: Any) -> ImageLayout:
        (rows, columns), tile = self._tiles(height, width), token * self.pass_tokens
        lines = [
            "".join(f"{_EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        text = f"{tiles}{_EDGE}<global-img>{tile}{_EDGE}"
        return ImageLayout(text, self.pass_tokens * (rows * columns + 1))

    def passes(self, arrays: Arrays) -> list[TowerPass]:
        """Tiles of zeros are the padding of a batch."""
        pixels = arrays["pixel_values"]
        tiles = pixels.reshape(-1, 1, 1, *pixels.shape[2:])
        return [TowerPass({"pixel_values": tile}, self.pass_tokens) for tile in tiles if tile.any()]

    def _tiles(self, height: int, width: int) -> tuple[int, int]:
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {})
        return rows, columns
