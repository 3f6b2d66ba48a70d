"""Weights rounded to 8 bits at load. The parts are the integers, and a float32 scale per output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.worker.formats.interface import Matrix, WeightFormat

_ROWS_AT_ONCE = 1024  # bounds the float32 copy


class Int8(WeightFormat):
    def encode(self, weight: Tensor) -> Matrix:
        integers = weight.new_empty(weight.shape, dtype=torch.int8)
        scale = weight.new_ones(len(weight), dtype=torch.float32)
        for start in range(0, len(weight) if weight.numel() else 0, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            wide = weight[rows].to(self.dtype).float()
            scale[rows] = (wide.abs().amax(1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
            integers[rows] = (wide / scale[rows, None]).round()
        return Matrix(self, (integers, scale), weight.shape[1])

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        integers, scale = parts
        return integers * scale[:, None]

    def num_bytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs + 4)
