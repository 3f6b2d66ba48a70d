"""Gemma 4: any shape within a budget of tokens, which in some sizes attend to each other."""

from typing import Any

from shoal.engine.images.markup import ImageLayout
from shoal.worker.vision.families.interface import Arrays, DecoderTraits, ImageFamily, TowerPass


class Gemma4Images(ImageFamily):
    MODULES = ("vision_tower", "embed_vision")
    ARGUMENTS = ("pixel_values", "image_position_ids")

    @property
    def processor_name(self) -> tuple[str, str]:
        return "gemma4", "Gemma4"

    @property
    def traits(self) -> DecoderTraits:
        text = self.config.text_config
        both_ways = text.use_bidirectional_attention == "vision"
        return DecoderTraits(text.pad_token_id or 0, is_bidirectional=both_ways, only_windows=True)

    @property
    def max_tokens(self) -> int:
        return int(self.processor.max_soft_tokens)

    @property
    def patches_per_token(self) -> int:
        return int(self.vision.pooling_kernel_size**2)

    def layout(self, height: int, width: int, token: str, tokenizer: Any) -> ImageLayout:
        patch, pooled = self.processor.patch_size, self.processor.pooling_kernel_size
        height, width = self.module.get_aspect_ratio_preserving_size(
            height, width, patch, self.max_tokens * pooled**2, pooled
        )
        count = height * width // (patch * pooled) ** 2
        start = getattr(tokenizer, "boi_token", "<|image>")
        end = getattr(tokenizer, "eoi_token", "<image|>")
        return ImageLayout(start + token * count + end, count)

    def passes(self, arrays: Arrays) -> list[TowerPass]:
        """Without their padding, so that attention needs no mask."""
        passes = []
        for pixels, places in zip(
            arrays["pixel_values"], arrays["image_position_ids"], strict=True
        ):
            real = (places != -1).all(1)
            own = {"pixel_values": pixels[None, real], "image_position_ids": places[None, real]}
            passes.append(TowerPass(own, int(real.sum()) // self.patches_per_token))
        return passes
