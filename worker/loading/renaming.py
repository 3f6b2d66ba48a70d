"""A checkpoint's tensors under other names."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from shoal.worker.loading.weights import Shape, Weights


class RenamedWeights(Weights):
    def __init__(self, stored: Weights, originals: Mapping[str, str]) -> None:
        """`originals` has the stored name for each new one."""
        self._stored, self._originals = stored, originals
        self.has_saved_names = stored.has_saved_names
        self.shapes = {name: stored.shapes[original] for name, original in originals.items()}

    def packed(self, name: str, *where: Any, **more: Any) -> Any:
        return self._stored.packed(self._originals[name], *where, **more) if name in self else None

    def stored_shape(self, name: str) -> Shape:
        return self._stored.stored_shape(self._originals[name]) if name in self else ()

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        return self._stored._read(self._originals[name], shape, index)


def replaced(name: str, pieces: Sequence[tuple[str, str]]) -> str:
    for old, new in pieces:
        name = name.replace(old, new)
    return name


def with_replaced(weights: Weights, pieces: Sequence[tuple[str, str]]) -> Weights:
    if not pieces:
        return weights
    return RenamedWeights(weights, {replaced(name, pieces): name for name in weights.shapes})
