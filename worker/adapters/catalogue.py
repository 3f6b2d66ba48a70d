"""The tensors of a model that adapters may change, under names that all adapters agree on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from shoal.worker.kernels.low_rank.sites import AdapterSite

# What a decoder lies within depends on the class that was trained, and on transformers' version.
_OUTER = re.compile(r"^((model|language_model|text_model|llm|thinker|backbone)\.)+")
_NUMBERED = re.compile(r"(?<=\d\.)w[123](?=\.weight$)")
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_LAYER = re.compile(r"\D*\d+\.")


@lru_cache(4096)
def plain_name(name: str) -> str:
    name = _OUTER.sub("", name).replace(".block_sparse_moe.", ".mlp.")
    return _NUMBERED.sub(lambda found: _PROJECTIONS[found[0]], name)


def layer_of(name: str) -> str:
    """No site joins tensors of two layers."""
    return found[0] if (found := _LAYER.match(name)) else ""


@dataclass(slots=True)
class AdaptableTensor:
    shape: tuple[int, int]
    experts: int | None  # if it is a stack
    sites: dict[int, AdapterSite] = field(default_factory=dict)  # of this rank, by number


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
