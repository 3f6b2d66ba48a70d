"""Weights, kernels and peers that cost nothing, so that a model of any size can be rehearsed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.worker.collectives.interface import Solo
from shoal.worker.kernels.interface import Linear
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.weights import RandomWeights, Shape


class HollowWeights(RandomWeights):
    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        return torch.tensor(1.0).expand(shape)[index]

    def keep(self, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)


class HollowKernels(ReferenceKernels):
    """Products of the right shape, in which only a row with a NaN gives NaN."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.elements = 0

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        self.elements += weight.numel()
        return Linear(weight, None, weight.shape[1], weight.shape[0])

    def weight_rows(self, linear: Linear, rows: Tensor) -> Tensor:
        return torch.ones(len(rows), linear.in_features)

    def logits(self, x: Tensor, linear: Linear) -> Tensor:
        if x.shape[1] != linear.in_features:
            raise RuntimeError(f"a layer with {linear.in_features} inputs was given {x.shape[1]}")
        return (x.sum(1, keepdim=True) * 0 + 1).expand(-1, linear.out_features)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        return self.logits(x, linear).contiguous()


class Absent(Solo):
    """A rank whose peers are imagined."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return x[:, :1].expand(-1, sum(widths))
