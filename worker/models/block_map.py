"""Where each layer lies within a block, on a rank whose layers may differ in what they store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.worker.kernels.operands import LayerCache
from shoal.worker.models.cache_layout import CacheLayout


class Stored(NamedTuple):
    """What one layer keeps of a token on one rank."""

    width: int  # KV heads times their size, with any scales
    has_values: bool  # as wide again

    @property
    def elements(self) -> int:
        return self.width * (1 + self.has_values)


@dataclass(frozen=True, slots=True)
class BlockMap:
    """Layers of one width get a plane for keys and one for values. Others would leave part of such
    planes empty, so they lie end to end in a single one. Sizes count one token's elements."""

    layers: tuple[Stored, ...]
    starts: tuple[int, ...]  # counted through the planes in turn
    planes: int
    plane_width: int

    @classmethod
    def of(cls, layout: CacheLayout, layers: Sequence[Stored]) -> "BlockMap":
        filled, starts = [0] * len(layout.groups), []
        for index, layer in enumerate(layers):
            starts.append(filled[layout.group_of(index)])
            filled[layout.group_of(index)] += layer.elements
        widths = {layer.width for layer in layers}
        width = widths.pop() if len(widths) == 1 else max(filled)
        return cls(tuple(layers), tuple(starts), max(filled) // width, width)

    def view(
        self, pool: Tensor, layer: int, kv_heads: int, block_size: int, dtype: torch.dtype
    ) -> LayerCache:
        width, has_values = self.layers[layer]

        def part(start: int) -> Tensor:
            plane, first = divmod(start, self.plane_width)
            own = pool[plane].view(dtype)[:, first * block_size : (first + width) * block_size]
            return torch.unflatten(own, 1, (kv_heads, -1))

        keys = part(self.starts[layer])
        return LayerCache(
            keys, part(self.starts[layer] + width) if has_values else keys, block_size
        )
