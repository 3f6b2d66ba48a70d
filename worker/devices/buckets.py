"""The shapes that steps are padded to. A graph replays fixed shapes, so each has its own."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shoal.engine.plan import Capacity

MOST_SEQUENCES = 512
MOST_TOKENS = 2048  # a larger step keeps a GPU busy for longer than the host takes to launch it
# Attention splits long decodes only when it has few sequences, and padding counts among them.
_FEW_SEQUENCES = 32
_DECODES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, MOST_SEQUENCES, 32))
_MIXED = (4, 8, 16, 32, *range(64, 1024, 64), *range(1024, MOST_TOKENS, 128))


class Bucket(NamedTuple):
    tokens: int
    sequences: int
    mixed: bool  # whether a sequence may have several tokens, as a chunk or a draft does


class Buckets:
    def __init__(self, capacity: Capacity, *, mixed: bool) -> None:
        """Without `mixed`, there are buckets only for steps of decodes."""
        tokens = min(capacity.max_batch_tokens, MOST_TOKENS)
        sequences = min(tokens, capacity.max_scored_rows, MOST_SEQUENCES)
        self._decodes = _up_to(_DECODES, sequences)
        self._mixed = _up_to(_MIXED, tokens) if mixed and tokens > 1 else []
        self._crowds = _up_to([_FEW_SEQUENCES], sequences)

    def __iter__(self) -> Iterator[Bucket]:
        """Largest first, so that each graph fits in the memory that those before it leave."""
        buckets = {Bucket(size, size, False) for size in self._decodes}
        buckets |= {Bucket(t, min(t, s), True) for t in self._mixed for s in self._crowds}
        return iter(sorted(buckets, reverse=True))

    def holding(self, tokens: int, sequences: int, *, mixed: bool) -> Bucket | None:
        """The smallest that does."""
        size = _next_size(self._mixed if mixed else self._decodes, tokens)
        crowd = _next_size(self._crowds, sequences) if mixed else size
        return Bucket(size, min(size, crowd), mixed) if size and crowd else None


def _up_to(sizes: Iterable[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


def _next_size(sizes: list[int], needed: int) -> int | None:
    index = bisect_left(sizes, needed)
    return sizes[index] if index < len(sizes) else None
