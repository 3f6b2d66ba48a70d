"""One rank's resident adapters, where its kernels find them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.worker.kernels.low_rank.layout import FindFactors, Layout
from shoal.worker.kernels.low_rank.sites import PANEL, AdapterSite, LowRank, Origin
from shoal.worker.kernels.operands import ExpertStack, Linear

ENTRY = 5  # int64: the addresses of `down`, `up` and `starts`, the latents, and the window


class RowSlots(NamedTuple):
    """The slot of each row's adapter, or -1, as int32 on the device. Spare ones may follow."""

    tokens: Tensor
    scored: Tensor


class AdapterBank:
    """Kernels reach an adapter through `table`, so a graph that is captured once serves any.

    For each site and slot, that has 0 or the address of one entry for each expert. An entry that
    the adapter leaves alone is all zeros. Nothing is allocated until an adapter is first loaded.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.sites: list[AdapterSite] = []
        self.rows: RowSlots | None = None  # during a step in which any row has an adapter
        self.device, self._dtype = device, dtype
        self.table = torch.empty(0, dtype=torch.int64, device="cpu")
        self._held: dict[int, list[Tensor]] = defaultdict(list)

    def attach(self, linear: Linear, origin: Origin) -> Linear:
        """The same weight, as one that adapters may change."""
        inputs = linear.in_features
        if origin.use == "lookup":  # as if a token were a vector that is 1 at its id
            inputs = len(origin.parts(0)[0].rows)
        return replace(linear, site=self._add_site(origin, inputs, None))

    def attach_stack(self, stack: ExpertStack, origin: Origin) -> ExpertStack:
        origin = replace(origin, experts=stack.count, columns=stack.columns)
        return replace(stack, linear=self.attach(stack.linear, origin))

    def open(self, slots: int) -> None:
        """Once all the sites are known. Only the first call does anything."""
        if not self.table.numel():
            self.table = torch.zeros(len(self.sites), slots, dtype=torch.int64, device=self.device)

    def select(self, rows: RowSlots | None) -> None:
        self.rows = rows

    @contextmanager
    def only(self, tokens: Tensor) -> Iterator[None]:
        """Meanwhile, products have a row for just these of the step's tokens."""
        if (rows := self.rows) is None:
            yield
            return
        self.select(rows._replace(tokens=rows.tokens[tokens]))
        try:
            yield
        finally:
            self.select(rows)

    def put(self, slot: int, sites: Iterable[AdapterSite], find: FindFactors) -> None:
        """Give a slot what an adapter has for these sites."""
        laid = {s: [Layout(s, e, find).fill() for e in range(s.origin.experts)] for s in sites}
        if not (laid := {site: changes for site, changes in laid.items() if any(changes)}):
            return
        found = [(site, each) for site, changes in laid.items() for each in changes if each]
        matrices = iter(self._keep(slot, [self._stored(s, m) for s, c in found for m in c[:2]]))
        starts = iter(self._keep(slot, [change.starts for _, change in found]))
        entries = []
        for site, changes in laid.items():
            kept = [c and LowRank(next(matrices), next(matrices), next(starts)) for c in changes]
            entries.append(torch.tensor([_entry(site, each) for each in kept], device="cpu"))
            site.changes[slot] = () if site.is_native else kept
        places = [[site.number for site in laid], [e.data_ptr() for e in self._keep(slot, entries)]]
        numbers, addresses = torch.tensor(places, device="cpu").to(self.device)
        self.table[:, slot].index_copy_(0, numbers, addresses)

    def drop(self, slot: int) -> None:
        if self._held.pop(slot, None):
            self.table[:, slot] = 0
            for site in self.sites:
                site.changes.pop(slot, None)

    def _add_site(self, origin: Origin, inputs: int, group: int | None) -> AdapterSite:
        self.sites.append(AdapterSite(len(self.sites), origin, inputs, group))
        return self.sites[-1]

    def _stored(self, site: AdapterSite, matrix: Tensor) -> Tensor:
        """`down` or `up`, in the order that the site's kernel wants."""
        return matrix

    def _keep(self, slot: int, tensors: list[Tensor]) -> list[Tensor]:
        """Dense copies on the device, in one allocation."""
        sizes = [each.numel() for each in tensors]
        whole = tensors[0].new_empty(sum(sizes))
        for room, each in zip(whole.split(sizes), tensors, strict=True):
            room.view(each.shape).copy_(each)
        self._held[slot].append(whole := whole.to(self.device))
        return [room.view(t.shape) for room, t in zip(whole.split(sizes), tensors, strict=True)]


def _entry(site: AdapterSite, change: LowRank | None) -> list[int]:
    if change is None:
        return [0] * ENTRY
    window = change.up[0].numel() // site.group
    return [*(each.data_ptr() for each in change), len(change.down) * PANEL, window]
