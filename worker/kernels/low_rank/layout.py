"""Cuts an adapter's factors to one rank's site, and lays them out as the kernels read them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.worker.kernels.low_rank.sites import PANEL, AdapterSite, LowRank, StoredPart


class Factors(NamedTuple):
    """A stored tensor changes by `up @ down`. Those of a stack have an axis of experts first."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


FindFactors = Callable[[str], Factors | None]


class Layout:
    """Of one expert of a site, under one adapter.

    Every tensor's latents start at an even place, and windows add nothing but zeros to a sum. So
    the sums have the same terms in the same order, however the ranks divide the outputs.
    """

    def __init__(self, site: AdapterSite, expert: int, find: FindFactors) -> None:
        self._site, self._expert = site, expert
        self._parts = [(p, found) for p in site.origin.parts(expert) if (found := find(p.name))]
        self._latents: dict[str, slice] = {}
        end = 0
        for part, factors in self._parts:
            if part.name not in self._latents:
                rank = factors.up.shape[-1]
                self._latents[part.name], end = slice(end, end + rank), _round_up(end + rank, 2)
        self._width, self._inputs = _round_up(end, PANEL), _round_up(site.inputs, 2)
        self._groups = -(-site.outputs // site.group)
        self._starts, self._window = np.zeros(0, np.int32), 0
        if self._parts and self._groups:
            self._find_windows()

    @property
    def num_elements(self) -> int:
        up = self._groups * self._window * self._site.group
        return up and up + self._width * self._inputs

    def _find_windows(self) -> None:
        outputs, order = self._site.origin.outputs, self._order()
        first, end = np.full(outputs + 1, self._width), np.zeros(outputs + 1, np.int64)
        for part, _ in self._parts:
            own = self._latents[part.name]
            first[part.outputs] = np.minimum(first[part.outputs], own.start)
            end[part.outputs] = np.maximum(end[part.outputs], _round_up(own.stop, 2))
        first, end = first[order].min(1), end[order].max(1)
        self._window = max(int((end - first).max()), 0)
        self._starts = np.minimum(first, self._width - self._window).astype(np.int32)

    def _order(self) -> np.ndarray:
        """[groups, group]. Padding is -1, which picks a spare last row."""
        site, origin = self._site, self._site.origin
        order = np.full(self._groups * site.group, -1)
        order[: site.outputs] = range(site.outputs) if origin.order is None else origin.order
        return order.reshape(-1, site.group)

    def fill(self) -> LowRank | None:
        if not self.num_elements:
            return None
        like, columns = self._parts[0][1].up, self._site.origin.columns
        down = like.new_zeros(self._width, self._inputs)
        up = like.new_zeros(self._site.origin.outputs + 1, self._width)
        for part, factors in self._parts:
            own, latents = _cut(factors, part), self._latents[part.name]
            taken = own.down if columns is None else _reordered(own.down, columns[self._expert])
            down[latents, : taken.shape[1]], up[part.outputs, latents] = taken, own.up
        starts = torch.from_numpy(self._starts)
        windows = up.unfold(1, self._window, 1)[torch.from_numpy(self._order()), starts[:, None]]
        return LowRank(torch.unflatten(down, 0, (-1, PANEL)).mT, windows.mT, starts)


def _cut(factors: Factors, part: StoredPart) -> Factors:
    down, up = factors if part.expert is None else (each[part.expert[0]] for each in factors)
    rows, columns = (slice(each.start, each.stop, each.step) for each in (part.rows, part.columns))
    down, up = down[:, columns], up[rows]
    return Factors(up.T, down.T) if part.is_transposed else Factors(down, up)


def _reordered(down: Tensor, columns: Tensor) -> Tensor:
    """Padding repeats an input, which must count once."""
    columns = columns.cpu()
    firsts = torch.from_numpy(np.unique(columns.numpy(), return_index=True)[1])
    taken = down.new_zeros(len(down), len(columns))
    taken[:, firsts] = down[:, columns[firsts]]
    return taken


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
