"""Where each layer's KV lives in a rank's pool, which is bytes: [planes, blocks, bytes]."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.engine.cache.kinds import CacheKind
from shoal.worker.kernels.interface import LayerCache

_MAX_PADDING = 1.15


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """Layers of one attention type, dealt into groups of equal depth so that blocks are equal."""

    groups: tuple[CacheKind, ...]
    depth: int  # layers in a block
    places: tuple[tuple[int, int], ...]  # each layer's group, and its index there

    @classmethod
    def of(cls, layers: Sequence[CacheKind]) -> "CacheLayout":
        counts = Counter(sorted(layers, key=lambda kind: kind.order))
        # Deeper blocks mean fewer tables for the scheduler to keep, but more unused planes.
        depth = max(
            depth
            for depth in range(1, max(counts.values()) + 1)
            if sum(-(-n // depth) * depth for n in counts.values()) <= _MAX_PADDING * len(layers)
        )
        groups = [kind for kind, count in counts.items() for _ in range(-(-count // depth))]
        places, seen = [], Counter[CacheKind]()
        for kind in layers:
            places.append((groups.index(kind) + seen[kind] // depth, seen[kind] % depth))
            seen[kind] += 1
        return cls(tuple(groups), depth, tuple(places))

    def group_of(self, layer: int) -> int:
        return self.places[layer][0]

    def pool_shape(self, num_blocks: int, block_bytes: int) -> tuple[int, int, int]:
        """Each layer has a plane of keys and one of values. A block has `block_bytes` in each."""
        return 2 * self.depth, num_blocks, block_bytes

    def view(
        self,
        pool: Tensor,
        layer: int,
        kv_heads: int,
        head_dim: int,
        block_size: int,
        dtype: torch.dtype,
    ) -> LayerCache:
        plane, shape = 2 * self.places[layer][1], (kv_heads, block_size * head_dim)
        planes = pool[plane : plane + 2].view(dtype)
        keys, values = planes[:, :, : shape[0] * shape[1]].unflatten(2, shape)
        return LayerCache(keys, values, block_size)
