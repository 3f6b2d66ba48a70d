"""Which heads, columns and tokens each rank holds. Nothing has to divide evenly."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from shoal.engine.errors import SetupError

_ALIGNMENT = 64  # matrix kernels work in tiles, so wide slices end on a whole one

# Outputs and inputs, and perhaps the name of a module that a checkpoint quantizes as it does this.
MatrixShape = tuple[int, int] | tuple[int, int, str]
EMBEDDING = "embedding"


def named(module: str, *shapes: tuple[int, int]) -> list[MatrixShape]:
    return [(*shape, module) for shape in shapes]


@dataclass(frozen=True, slots=True)
class Heads:
    """One rank's attention heads."""

    queries: range
    kv: range

    @property
    def kv_head_of(self) -> list[int]:
        """For each of the rank's query heads, the index of its KV head on the rank."""
        return [head * len(self.kv) // len(self.queries) for head in range(len(self.queries))]


@dataclass(frozen=True, slots=True)
class Division:
    """One rank among the others."""

    rank: int
    size: int
    # Whether no sum is divided among ranks, which gives the same bits on any number of them.
    # It takes two gathers for each projection to the hidden state, in place of one all-reduce.
    exact: bool

    def merge_shape(self, hidden: int, shares: Sequence[range]) -> tuple[int, int]:
        """The rank's outputs and inputs of that projection."""
        if self.exact:
            return len(split_width(hidden, self.size)[self.rank]), shares[-1].stop
        return hidden, len(shares[self.rank])

    def merge_part(self, hidden: int, shares: Sequence[range]) -> tuple[range, range]:
        """Which outputs and inputs those are."""
        if self.exact:
            inputs = range(shares[0].start, shares[-1].stop)
            return split_width(hidden, self.size)[self.rank], inputs
        return range(hidden), shares[self.rank]

    def merge_widths(
        self, hidden: int, shares: Sequence[range]
    ) -> tuple[list[int], list[int]] | None:
        """What each rank gives to the gathers before and after it, if there are any."""
        if not self.exact:
            return None
        return [*map(len, shares)], [*map(len, split_width(hidden, self.size))]


def split(count: int, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one, the longer ones first."""
    each, extra = divmod(count, parts)
    return [range(*ends) for ends in pairwise(i * each + min(i, extra) for i in range(parts + 1))]


def split_width(width: int, parts: int, alignment: int = _ALIGNMENT) -> list[range]:
    """Split the columns of an MLP, or a vocabulary."""
    unit = alignment if width >= 8 * alignment * parts else 1
    tiles = split(-(-width // unit), parts)
    return [range(part.start * unit, min(part.stop * unit, width)) for part in tiles]


def split_heads(query_heads: int, kv_heads: int, ranks: int) -> list[Heads]:
    """Give each KV head to one rank, with its query heads.

    Only when ranks outnumber KV heads do several ranks store one, and share out its query heads.
    """
    if kv_heads < 1 or query_heads % kv_heads:
        raise SetupError(f"the model's {query_heads} query heads cannot share {kv_heads} KV heads")
    if ranks > query_heads:
        raise SetupError(
            f"tensor_parallel is {ranks}, but the model has {query_heads} attention heads and "
            f"each rank needs one; use --tensor-parallel {query_heads} or less"
        )
    group = query_heads // kv_heads
    if ranks <= kv_heads:
        return [Heads(scaled(kv, group), kv) for kv in split(kv_heads, ranks)]
    return [
        Heads(shifted(queries, head * group), range(head, head + 1))
        for head, sharers in enumerate(split(ranks, kv_heads))
        for queries in split(group, len(sharers))
    ]


def scaled(part: range, factor: int) -> range:
    return range(part.start * factor, part.stop * factor)


def shifted(part: range, offset: int) -> range:
    return range(part.start + offset, part.stop + offset)
