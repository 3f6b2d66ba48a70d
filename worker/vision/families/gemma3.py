"""Gemma 3: a square of one size, whose tokens all attend to each other."""

from types import MappingProxyType
from typing import Any

import numpy as np

from shoal.engine.images.markup import ImageLayout
from shoal.worker.vision.families.interface import Arrays, DecoderTraits, ImageFamily, TowerPass


class Gemma3Images(ImageFamily):
    MODULES = ("vision_tower", "multi_modal_projector")
    ARGUMENTS = ("pixel_values",)
    FIXED = MappingProxyType(
        {
            "do_pan_and_scan": False,
            "pan_and_scan_min_crop_size": 256,
            "pan_and_scan_max_num_crops": 4,
            "pan_and_scan_min_ratio_to_activate": 1.2,
        }
    )

    @property
    def processor_name(self) -> tuple[str, str]:
        return "gemma3", "Gemma3"

    @property
    def traits(self) -> DecoderTraits:
        return DecoderTraits(is_bidirectional=True)

    @property
    def pass_tokens(self) -> int:
        return int(self.config.mm_tokens_per_image)

    @property
    def max_tokens(self) -> int:
        crops = self.processor.pan_and_scan_max_num_crops if self.processor.do_pan_and_scan else 0
        return self.pass_tokens * (1 + crops)

    @property
    def patches_per_token(self) -> int:
        return int((self.vision.image_size // self.vision.patch_size) ** 2 // self.pass_tokens)

    def marker(self, token: str, tokenizer: Any) -> str:
        return getattr(tokenizer, "boi_token", "<start_of_image>")

    def layout(self, height: int, width: int, token: str, tokenizer: Any) -> ImageLayout:
        end = getattr(tokenizer, "eoi_token", "<end_of_image>")
        text = f"\n\n{self.marker(token, tokenizer)}{token * self.pass_tokens}{end}\n\n"
        if crops := self._num_crops(height, width):
            preface = f"Here is the original image {text} and here are some crops to help you see"
            text = " ".join([preface, "better", *[text] * crops])
        return ImageLayout(text, self.pass_tokens * (1 + crops))

    def passes(self, arrays: Arrays) -> list[TowerPass]:
        squares = arrays["pixel_values"]
        return [TowerPass({"pixel_values": each[None]}, self.pass_tokens) for each in squares]

    def _num_crops(self, height: int, width: int) -> int:
        processor = self.processor
        if not processor.do_pan_and_scan:
            return 0
        values = {name: getattr(processor, name) for name in self.FIXED if name.startswith("pan")}
        return len(processor.pan_and_scan(np.broadcast_to(0, (3, height, width)), **values))
