"""Where each layer's KV lives in a rank's pool, which is bytes: [planes, blocks, bytes]."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from shoal.engine.cache.kinds import CacheKind
from shoal.worker.formats.kv import KvFormat
from shoal.worker.kernels.operands import LayerCache

_MAX_PADDING = 1.15  # unless no size of block achieves it

_Layer = tuple[CacheKind, int]  # and its size


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """Layers of one kind and size, dealt into groups that each nearly fill a block."""

    groups: tuple[CacheKind, ...]
    depth: int  # the most layers in a block
    places: tuple[tuple[int, int], ...]  # each layer's group, and its index there

    @classmethod
    def of(cls, kinds: Sequence[CacheKind], sizes: Sequence[int] | None = None) -> "CacheLayout":
        """`sizes` are what each layer stores of a token, in any unit. By default they are equal."""
        layers = list(zip(kinds, sizes or [1] * len(kinds), strict=True))
        counts = Counter(sorted(layers, key=lambda layer: layer[0].order))
        room = _room_of_a_block(counts)
        groups = [key for key, n in counts.items() for _ in range(0, n, room // key[1])]
        places, seen = [], Counter[_Layer]()
        for layer in layers:
            group, index = divmod(seen[layer], room // layer[1])
            places.append((groups.index(layer) + group, index))
            seen[layer] += 1
        depth = 1 + max(index for _, index in places)
        return cls(tuple(kind for kind, _ in groups), depth, tuple(places))

    def of_stage(self, own: slice, sizes: Sequence[int]) -> "CacheLayout":
        """For ranks that hold only some layers. Every group takes as many blocks on them as on the
        others, so their layers are dealt again, evenly, among the groups of each kind and size."""
        keys = [(self.groups[g], size) for (g, _), size in zip(self.places, sizes, strict=True)]
        places, seen = [], Counter[_Layer]()
        for key in keys[own]:
            alike = sorted({self.group_of(i) for i, other in enumerate(keys) if other == key})
            index, turn = divmod(seen[key], len(alike))
            places.append((alike[turn], index))
            seen[key] += 1
        return CacheLayout(self.groups, 1 + max(index for _, index in places), tuple(places))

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
        stored: KvFormat,
    ) -> LayerCache:
        plane, shape = 2 * self.places[layer][1], (kv_heads, block_size * stored.width(1, head_dim))
        planes = pool[plane : plane + 2].view(stored.dtype)
        keys, values = planes[:, :, : shape[0] * shape[1]].unflatten(2, shape)
        return LayerCache(keys, values, block_size)


def _room_of_a_block(counts: Mapping[_Layer, int]) -> int:
    """Larger blocks mean fewer tables for the scheduler to keep, but more of them unused.

    Each kind is judged alone, since a long sequence holds little but blocks of full attention.
    """

    def padding(room: int) -> float:
        ratios = (-(-n // (room // size)) * room / (n * size) for (_, size), n in counts.items())
        return max(_MAX_PADDING, *ratios)

    widest = max(size for _, size in counts)
    rooms = {size * depth for (_, size), n in counts.items() for depth in range(1, n + 1)}
    return min((room for room in rooms if room >= widest), key=lambda room: (padding(room), -room))
