"""The shapes that steps are padded to. A graph replays fixed shapes, so each has its own."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shoal.engine.plan import Capacity

MOST_SEQUENCES = 512
MOST_TOKENS = 2048  # a larger step keeps a GPU busy for longer than the host takes to launch it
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
        self._sequences = min(tokens, capacity.max_scored_rows, MOST_SEQUENCES)
        self._sizes = {
            False: _up_to(_DECODES, self._sequences),
            True: _up_to(_MIXED, tokens) if mixed and tokens > 1 else [],
        }

    def __iter__(self) -> Iterator[Bucket]:
        """Largest first, so that each graph fits in the memory that those before it leave."""
        buckets = (self._of(size, mixed) for mixed, sizes in self._sizes.items() for size in sizes)
        return iter(sorted(buckets, reverse=True))

    def holding(self, tokens: int, sequences: int, *, mixed: bool) -> Bucket | None:
        """The smallest that does."""
        sizes = self._sizes[mixed]
        index = bisect_left(sizes, tokens)
        fits = index < len(sizes) and sequences <= self._sequences
        return self._of(sizes[index], mixed) if fits else None

    def _of(self, tokens: int, mixed: bool) -> Bucket:
        return Bucket(tokens, min(tokens, self._sequences), mixed)


def _up_to(sizes: Iterable[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]
