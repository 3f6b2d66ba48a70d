"""Between the ranks' blocks and a page, which has each layer's heads in the model's order."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.engine.cache.kinds import State
from shoal.engine.tiers.pages import Page, PageName, paged_kinds
from shoal.worker.models.interface import Blueprint

Raw = list[NDArray[np.uint8]]  # of each rank, the bytes of some blocks, end to end


class _Run(NamedTuple):
    in_blocks: int
    in_page: int
    length: int


class PageLayout:
    def __init__(self, blueprint: Blueprint) -> None:
        ranks, groups = range(blueprint.settings.num_ranks), blueprint.context.groups
        size = blueprint.settings.block_size
        self._block_bytes = [math.prod(blueprint.pool_shape(rank, 1, size)) for rank in ranks]
        every = [list(blueprint.stored_parts(rank)) for rank in ranks]
        self.page_sizes: list[int] = []
        self._num_blocks: list[int] = []
        self._runs: list[list[list[_Run]]] = []  # by kind and rank
        for own in paged_kinds(groups):
            parts = [[part for part in parts if part.group in own] for parts in every]
            lengths: dict[tuple[int, ...], int] = {}
            for part in sorted((part for each in parts for part in each), key=lambda p: p.name):
                lengths[part.name] = max(lengths.get(part.name, 0), part.unit * part.units.stop)
            starts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
            self.page_sizes.append(sum(lengths.values()))
            self._num_blocks.append(
                k.blocks if isinstance(k := groups[own[0]], State) else len(own)
            )
            self._runs.append(
                [
                    _joined(
                        _Run(
                            own.index(part.group) * block_bytes + part.offset,
                            starts[part.name] + part.unit * part.units.start,
                            part.unit * len(part.units),
                        )
                        for part in each
                    )
                    for each, block_bytes in zip(parts, self._block_bytes, strict=True)
                ]
            )

    def to_pages(self, names: Sequence[PageName], raw: Raw) -> list[Page]:
        pages = []
        for name, blocks in zip(names, self._split(names, raw), strict=True):
            page = np.empty(self.page_sizes[name.kind], np.uint8)
            for own, runs in zip(blocks, self._runs[name.kind], strict=True):
                for source, target, length in runs:
                    page[target : target + length] = own[source : source + length]
            pages.append(Page(name, page.tobytes()))
        return pages

    def to_raw(self, pages: Sequence[Page]) -> Raw:
        names = [page.name for page in pages]
        num_blocks = sum(self._num_blocks[name.kind] for name in names)
        raw = [np.zeros(num_blocks * size, np.uint8) for size in self._block_bytes]
        for (name, data), blocks in zip(pages, self._split(names, raw), strict=True):
            page = np.frombuffer(data, np.uint8)
            for own, runs in zip(blocks, self._runs[name.kind], strict=True):
                for target, source, length in runs:
                    own[target : target + length] = page[source : source + length]
        return raw

    def _split(self, names: Sequence[PageName], raw: Raw) -> list[Raw]:
        edges = accumulate((self._num_blocks[name.kind] for name in names), initial=0)
        return [
            [
                own[start * size : stop * size]
                for own, size in zip(raw, self._block_bytes, strict=True)
            ]
            for start, stop in pairwise(edges)
        ]


def _joined(runs: Iterable[_Run]) -> list[_Run]:
    """A lone rank's page is then mostly one copy."""
    joined: list[_Run] = []
    for run in runs:
        last = joined[-1] if joined else None
        if last and (last.in_blocks + last.length, last.in_page + last.length) == run[:2]:
            joined[-1] = last._replace(length=last.length + run.length)
        else:
            joined.append(run)
    return joined
