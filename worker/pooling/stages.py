"""What is done to the pooled vectors. Every rank has all of it, and it is never quantized."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from shoal.engine.pooling.recipe import (
    CutStage,
    DenseStage,
    ElementwiseStage,
    LayerNormStage,
    NormalizeStage,
    VectorStage,
)
from shoal.worker.formats.floats import Floats
from shoal.worker.kernels.encoder_pass import elementwise
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import Linear
from shoal.worker.models.slices import Part, Slices

Function = Callable[[Tensor], Tensor]

_LEAST_LENGTH = 1e-12


def project(kernels: Kernels, linear: Linear, x: Tensor) -> Tensor:
    return kernels.logits(x.to(kernels.activation_dtype), linear)


def count_weights(stages: Iterable[VectorStage]) -> int:
    dense = (stage for stage in stages if isinstance(stage, DenseStage))
    return sum(each.inputs * each.outputs * (1 + bool(each.shortcut)) for each in dense)


def load_stages(stages: Sequence[VectorStage], slices: Slices) -> Function:
    """From float32 to float32."""
    slices = replace(slices, format=Floats(slices.kernels.dtype), prefix="")
    functions = [_load(stage, slices) for stage in stages]

    def apply(x: Tensor) -> Tensor:
        for function in functions:
            x = function(x)
        return x.contiguous()

    return apply


def _load(stage: VectorStage, slices: Slices) -> Function:
    match stage:
        case DenseStage():
            return _load_dense(stage, replace(slices, hidden=stage.inputs))
        case LayerNormStage(name, width, eps, has_bias):
            weight = slices.floats(f"{name}.weight", width)
            bias = slices.floats(f"{name}.bias", width) if has_bias else None
            return lambda x: F.layer_norm(x, [width], weight, bias, eps)
        case ElementwiseStage(function):
            return partial(elementwise, slices.kernels, function)
        case NormalizeStage():
            return lambda x: x / x.square().sum(1, keepdim=True).sqrt().clamp(min=_LEAST_LENGTH)
        case CutStage(width):
            return lambda x: x[:, :width]
    raise AssertionError(f"{stage} is for the model's family to replace")


def _load_dense(stage: DenseStage, slices: Slices) -> Function:
    kernels, outputs = slices.kernels, range(stage.outputs)
    linear = slices.outward(Part(stage.name, stage.outputs, outputs), bias=stage.bias)
    shortcut = None
    if stage.shortcut:
        shortcut = slices.outward(Part(stage.shortcut, stage.outputs, outputs), bias=False)

    def apply(x: Tensor) -> Tensor:
        result = elementwise(kernels, stage.then, project(kernels, linear, x))
        if stage.adds_input:
            result += project(kernels, shortcut, x) if shortcut else x
        return result

    return apply
