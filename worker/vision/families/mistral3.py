"""Mistral 3: an image of any size, written row by row with a token between the rows."""

from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.engine.images.markup import ImageLayout
from shoal.worker.vision.families.interface import Arrays, ImageFamily, TowerPass

if TYPE_CHECKING:
    from PIL.Image import Image


class Mistral3Images(ImageFamily):
    MODULES = ("vision_tower", "multi_modal_projector")
    ARGUMENTS = ("pixel_values", "image_sizes")

    @property
    def processor_name(self) -> tuple[str, str]:
        return "pixtral", "Pixtral"

    @property
    def max_tokens(self) -> int:
        height, width = (-(-length // self._side) for length in self._largest)
        return height * width

    @property
    def patches_per_token(self) -> int:
        return int(self.config.spatial_merge_size**2)

    @property
    def patch_elements(self) -> int:
        """Its MLP has a gate, and it may keep every layer's output."""
        kept = self.vision.num_hidden_layers * self.vision.hidden_size
        return int(super().patch_elements + self.vision.intermediate_size + kept)

    @property
    def _side(self) -> int:
        """Of one token, in pixels."""
        return int(self.vision.patch_size * self.config.spatial_merge_size)

    @property
    def _largest(self) -> tuple[int, int]:
        size = self.processor.size
        return size.longest_edge or size.height, size.longest_edge or size.width

    def process(self, image: "Image", **options: Any) -> Arrays:
        return super().process(image, patch_size=self._side)

    def mend(self, model: Any) -> None:
        """It squeezes the features' first axis, which is all that an image of one token has."""
        model.multi_modal_projector.register_forward_hook(
            lambda module, inputs, features: features.reshape(1, -1, features.shape[-1])
        )

    def layout(self, height: int, width: int, token: str, tokenizer: Any) -> ImageLayout:
        blank = np.broadcast_to(0, (3, height, width))
        resized = self.module.get_resize_output_image_size(
            blank, self._largest, self._side, "channels_first"
        )
        rows, columns = (length // self._side for length in resized)
        if not rows * columns:
            raise ValueError("it is too narrow")
        return ImageLayout(
            "[IMG_BREAK]".join([token * columns] * rows) + "[IMG_END]", rows * columns
        )

    def passes(self, arrays: Arrays) -> list[TowerPass]:
        passes = []
        for pixels, size in zip(arrays["pixel_values"], arrays["image_sizes"], strict=True):
            height, width = size.tolist()
            own = {"pixel_values": pixels[None, :, :height, :width], "image_sizes": size[None]}
            passes.append(TowerPass(own, (height // self._side) * (width // self._side)))
        return passes
