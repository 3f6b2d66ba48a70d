"""The tensors of a model that adapters may change, by their plain names."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from shoal.worker.adapters.names import plain_name
from shoal.worker.kernels.low_rank.sites import AdapterSite


@dataclass(slots=True)
class AdaptableTensor:
    shape: tuple[int, int]
    experts: int | None  # if it is a stack
    sites: dict[int, AdapterSite] = field(default_factory=dict)  # of this rank, by number
    stage: int = 0  # of the pipeline; the first one's catalogue also lists the others' tensors


class Catalogue:
    def __init__(self, sites: Iterable[AdapterSite]) -> None:
        self.tensors: dict[str, AdaptableTensor] = {}
        for site in sites:
            origin = site.origin
            for expert in range(origin.experts + origin.elsewhere):
                for part in origin.parts(expert):
                    tensor = AdaptableTensor(part.shape, part.expert[1] if part.expert else None)
                    tensor = self.tensors.setdefault(plain_name(part.name), tensor)
                    if expert < origin.experts:
                        tensor.sites[site.number] = site

    def sites_of(self, names: Iterable[str]) -> list[AdapterSite]:
        known = filter(None, map(self.tensors.get, names))
        return [*{n: site for tensor in known for n, site in tensor.sites.items()}.values()]
