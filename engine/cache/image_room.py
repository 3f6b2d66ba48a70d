"""The memory plan's part for images: how large one may be, and how many features are kept."""

from dataclasses import dataclass

_SHARE = 4  # images may have one part in so many of what the weights leave
_NEVER_LOWERED_BELOW = 2048  # tokens
_MOST_CACHED_BYTES = 512 << 20
_MOST_CACHED_IMAGES = 64  # of the largest size


@dataclass(frozen=True, slots=True)
class ImageShape:
    max_tokens: int = 0  # that the processor makes of one image
    longest_run: int = 0  # of tokens that attend to each other, and so share a step


@dataclass(frozen=True, slots=True)
class ImageBytes:
    """What a rank needs for images, beside the tower's weights."""

    per_slot: int = 0  # one token's features
    per_token: int = 0  # while an image is encoded, for each of its tokens
    per_image: int = 0  # and whatever its size

    def working(self, num_tokens: int) -> int:
        return self.per_image + self.per_token * num_tokens


def image_room(cost: ImageBytes, largest: int, spare_bytes: int) -> tuple[int, int]:
    """The most tokens of one image, and the number of slots for features."""
    if not largest:
        return 0, 0
    allowance = spare_bytes // _SHARE
    fitting = (allowance - cost.per_image) // (cost.per_token + cost.per_slot)
    largest = min(largest, max(fitting, _NEVER_LOWERED_BELOW))
    cached = min(allowance - cost.working(largest), _MOST_CACHED_BYTES) // cost.per_slot
    return largest, max(largest, min(cached, _MOST_CACHED_IMAGES * largest))
