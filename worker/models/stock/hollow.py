"""Weights, kernels and peers that cost nothing, so that a model of any size can be rehearsed."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.interface import Matrix
from shoal.worker.kernels.operands import Linear
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.loading.weights import Shape, Weights

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
# A smaller tensor costs little, and may share its shape with one that a buffer is computed from.
_LARGE_ELEMENTS = 1 << 20


def hollow_model(
    config: PreTrainedConfig, auto: Any = AutoModelForCausalLM, **options: Any
) -> PreTrainedModel:
    """A model with its parameters on the meta device, and with real buffers.

    accelerate moves a parameter there only after it is allocated, and one layer's experts can be
    larger than the host's memory. So a first build, wholly on meta, finds the shapes to intercept.
    """
    with torch.device("meta"):
        outline = auto.from_config(copy.deepcopy(config), **options)
    shapes = {x.shape for x in outline.parameters() if x.numel() >= _LARGE_ELEMENTS}
    buffer_sizes = {x.numel() for x in outline.buffers()}  # not shapes: a buffer may be a view
    shapes = {shape for shape in shapes if shape.numel() not in buffer_sizes}
    with init_empty_weights(include_buffers=False), _MadeOnMeta(shapes):
        model: PreTrainedModel = auto.from_config(config, **options)
    return model


class _MadeOnMeta(TorchFunctionMode):
    def __init__(self, shapes: Collection[torch.Size]) -> None:
        super().__init__()
        self._shapes = shapes

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            hollow = func(*args, **kwargs | {"device": "meta"})
            if hollow.shape in self._shapes:
                return hollow
        return func(*args, **kwargs)


class HollowWeights(Weights):
    def __init__(self) -> None:
        self.shapes = {}

    def __contains__(self, name: str) -> bool:
        return True

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...]) -> Tensor:
        return torch.tensor(1.0).expand(shape)[index]

    def keep(self, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)


class HollowKernels(ReferenceKernels):
    """Products of the right shape, in which only a row with a NaN gives NaN."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)

    def pack(self, matrix: Matrix, bias: Tensor | None = None) -> Linear:
        return Linear(matrix.inputs, matrix.outputs)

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
