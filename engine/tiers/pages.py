"""Pages: KV in a form that does not depend on how a replica divides its model.

A page is all that the layers of one cache kind keep for one block of tokens, on all ranks. In a
pool it is a block of each group of that kind, or a state's bundle.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from shoal.engine.cache.kinds import CacheKind, State
from shoal.engine.cache.names import BlockNames
from shoal.engine.inputs import BlockHash
from shoal.engine.plan import Capacity


class PageName(NamedTuple):
    kind: int  # its place in `paged_kinds`
    hash: BlockHash


class Page(NamedTuple):
    name: PageName
    data: bytes | bytearray


def paged_kinds(groups: Sequence[CacheKind]) -> list[list[int]]:
    """The groups of each kind whose blocks have names. The order is the same on any layout."""
    own = {kind for kind in groups if kind.follows_tokens or isinstance(kind, State)}
    kinds = sorted(own, key=lambda kind: kind.order)
    return [[index for index, group in enumerate(groups) if group == kind] for kind in kinds]


class PageIndex:
    """Which pages a prefix needs, and what a pool calls their blocks."""

    def __init__(self, capacity: Capacity) -> None:
        self.block_size, self._names = capacity.block_size, BlockNames(capacity.groups)
        self._groups = paged_kinds(capacity.groups)
        self._kinds = [capacity.groups[groups[0]] for groups in self._groups]
        self._kind_of = {g: kind for kind, groups in enumerate(self._groups) for g in groups}

    def names(self, page: PageName) -> list[Hashable]:
        return [self._names.of(group, page.hash) for group in self._groups[page.kind]]

    def page(self, name: Hashable) -> PageName:
        group, block_hash = self._names.split(name)
        return PageName(self._kind_of[group], block_hash)

    def bundle_size(self, page: PageName) -> int:
        """0 for a page of plain blocks."""
        return kind.blocks if isinstance(kind := self._kinds[page.kind], State) else 0

    def num_blocks(self, page: PageName) -> int:
        return self.bundle_size(page) or len(self._groups[page.kind])

    def needed(self, hashes: Sequence[BlockHash], length: int, start: int = 0) -> list[PageName]:
        """To go on after `length` blocks, for one that could after `start`. Earliest first."""
        spans = [self._span(kind, length) for kind in self._kinds]
        return [
            PageName(kind, hashes[index])
            for index in range(start, length)
            for kind, span in enumerate(spans)
            if index in span
        ]

    def reach(self, hashes: Sequence[BlockHash], has: Callable[[PageName], bool]) -> int:
        """The most blocks after which a sequence could go on."""
        length, kind = len(hashes), 0
        whole = [range(0) for _ in self._kinds]  # of each kind, blocks that are known to be there
        while kind < len(self._kinds):
            span = self._span(self._kinds[kind], length)
            unknown = range(span.start, whole[kind].start) if whole[kind] else span
            gap = next(
                (i for i in unknown if i in span and not has(PageName(kind, hashes[i]))), None
            )
            whole[kind] = span if gap is None else range(span.start, gap)
            length, kind = (length, kind + 1) if gap is None else (gap, 0)
        return length

    def _span(self, kind: CacheKind, length: int) -> range:
        if isinstance(kind, State):
            return range(max(length - 1, 0), length)
        return range(kind.first_needed(length * self.block_size) // self.block_size, length)
