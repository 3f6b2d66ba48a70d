"""A weight format says how a matrix is read, sliced, counted and decoded to floats."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.worker.loading.weights import Weights


@dataclass(frozen=True, slots=True)
class Matrix:
    """An [outputs, inputs] weight.

    Each of its parts has one row for each output, so rows are cut and joined alike in any format.
    """

    format: "WeightFormat"
    parts: tuple[Tensor, ...]
    inputs: int

    @property
    def outputs(self) -> int:
        return len(self.parts[0])

    def rows(self, index: slice | Tensor) -> "Matrix":
        return replace(self, parts=tuple(part[index] for part in self.parts))

    def decode(self, dtype: torch.dtype) -> Tensor:
        return self.format.decode(self.parts).to(dtype)

    def copy_to(self, device: torch.device) -> "Matrix":
        """Its parts may have been views of a file."""
        dense = torch.contiguous_format
        parts = [part.detach().to(device, copy=True, memory_format=dense) for part in self.parts]
        return replace(self, parts=tuple(parts))


def join(matrices: Sequence[Matrix]) -> Matrix:
    """One after another's outputs."""
    first, *others = matrices
    columns = zip(*(matrix.parts for matrix in matrices), strict=True)
    return replace(first, parts=tuple(map(torch.cat, columns))) if others else first


@dataclass(frozen=True)
class WeightFormat(ABC):
    dtype: torch.dtype  # the model's

    def read(
        self,
        weights: Weights,
        name: str,
        shape: Sequence[int],
        outputs: range | None = None,
        inputs: range | None = None,
    ) -> Matrix:
        """A slice of the weight that has this name as floats."""
        return self.encode(weights.read(name, shape, outputs, inputs))

    @abstractmethod
    def encode(self, weight: Tensor) -> Matrix: ...

    @abstractmethod
    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        """Floats of any width. It must not wait for the device."""

    @abstractmethod
    def num_bytes(self, outputs: int, inputs: int) -> int: ...
