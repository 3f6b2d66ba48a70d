"""One rank's side of loading an adapter, which comes to it a layer at a time."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property, partial

import safetensors.torch
import torch

from shoal.worker.adapters.catalogue import Catalogue
from shoal.worker.adapters.names import layer_of, plain_name
from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.low_rank.bank import AdapterBank
from shoal.worker.kernels.low_rank.layout import Factors, Layout

_PADDED_AT_MOST = 2


class AdapterHolder:
    def __init__(self, bank: AdapterBank, slots: int, collective: Collective) -> None:
        self._bank, self._slots, self._collective = bank, slots, collective
        self.ran_out = False  # whether any rank had no memory for the last part

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self._bank.sites)

    def num_elements(self, factors: Mapping[str, Factors]) -> int:
        """That an adapter would take on this rank, or on the fullest stage of a pipeline.

        Other stages are taken to cut and pad their factors as this one does.
        """
        find, tensors = partial(_find, factors), self.catalogue.tensors
        own = sum(
            Layout(site, expert, find).num_elements
            for site in self.catalogue.sites_of(factors)
            for expert in range(site.origin.experts)
        )
        stored = Counter[int]()
        for name, both in factors.items():
            stored[tensors[name].stage] += sum(half.numel() for half in both)
        most = max(stored.values(), default=0)
        return own * most // stored[0] if stored[0] else _PADDED_AT_MOST * most

    @torch.inference_mode()
    def put(self, slot: int, part: bytes) -> None:
        """Every rank calls this at once."""
        bank, tensors, ran_out = self._bank, safetensors.torch.load(part), False
        names = {key.rpartition("/")[0] for key in tensors}
        factors = {n: Factors(*(tensors[f"{n}/{half}"] for half in Factors._fields)) for n in names}
        try:
            bank.open(self._slots)
            bank.put(slot, self.catalogue.sites_of(sorted(names)), partial(_find, factors))
        except torch.OutOfMemoryError:
            ran_out = True
        if self._collective.size > 1:
            votes = torch.tensor([ran_out], dtype=torch.int64, device=bank.device)
            ran_out = bool(self._collective.all_reduce(votes).item())
        self.ran_out = ran_out

    @torch.inference_mode()
    def drop(self, slot: int) -> None:
        self._bank.drop(slot)


def as_parts(factors: Mapping[str, Factors]) -> list[bytes]:
    """What `put` takes."""
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, both in factors.items():
        for half, tensor in both._asdict().items():
            dense = tensor.clone(memory_format=torch.contiguous_format)
            layers[layer_of(name)][f"{name}/{half}"] = dense
    return [safetensors.torch.save(tensors) for tensors in layers.values()]


def _find(factors: Mapping[str, Factors], name: str) -> Factors | None:
    return factors.get(plain_name(name))
