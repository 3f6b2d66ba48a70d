"""Where a rank's heads and channels lie in its blocks, so that pages can be made of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shoal.worker.models.cache_layout import CacheLayout


class BlockPart(NamedTuple):
    """A run of equal units, such as the heads of one layer's keys. Sizes are in bytes.

    Offsets count through a block's planes in turn, and in a state through its blocks in turn.
    """

    group: int
    name: tuple[int, ...]  # the same on every rank and layout, and ordered as in a page
    offset: int
    unit: int
    units: range  # which of the model's they are


def in_planes(
    layout: CacheLayout, plane_bytes: int, layers: Sequence[tuple[range, int]]
) -> Iterator[BlockPart]:
    """For `CacheLayout.view`. Each layer gives its KV heads, and the bytes of one in a block."""
    for layer, (heads, unit) in enumerate(layers):
        group, index = layout.places[layer]
        for part in 0, 1:
            yield BlockPart(group, (layer, part), (2 * index + part) * plane_bytes, unit, heads)
