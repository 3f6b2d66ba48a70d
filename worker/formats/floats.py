"""Weights in the model's own dtype."""

from collections.abc import Sequence

from torch import Tensor

from shoal.worker.formats.interface import Matrix, WeightFormat


class Floats(WeightFormat):
    def encode(self, weight: Tensor) -> Matrix:
        return Matrix(self, (weight.to(self.dtype),), weight.shape[1])

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0]

    def num_bytes(self, outputs: int, inputs: int) -> int:
        return outputs * inputs * self.dtype.itemsize
