"""Adapts a stock module that multiplies by its `weight` itself, as a mixture's router does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.low_rank.sites import Origin, StoredPart
from shoal.worker.kernels.operands import Linear


def adapt_own_product(name: str, module: nn.Module, kernels: Kernels) -> None:
    outputs, inputs = module.get_parameter("weight").shape
    part = StoredPart(f"{name}.weight", (outputs, inputs), range(outputs), range(inputs))
    linear = kernels.adapters.attach(Linear(inputs, outputs), Origin.joining([part]))
    plain: Callable[..., Any] = module.forward

    def forward(*arguments: Any, **options: Any) -> Any:
        if kernels.adapters.rows is None:
            return plain(*arguments, **options)
        with _Adapting(linear, kernels):
            return plain(*arguments, **options)

    module.forward = forward


class _Adapting(TorchFunctionMode):
    """The weight is known by its shape, since the module may have widened it first."""

    def __init__(self, linear: Linear, kernels: Kernels) -> None:
        super().__init__()
        self._linear, self._kernels = linear, kernels

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, linear = func(*args, **(kwargs or {})), self._linear
        if func is F.linear and args[1].shape == (linear.out_features, linear.in_features):
            x = args[0].reshape(-1, linear.in_features)
            self._kernels.adapted(result.view(len(x), -1), x, linear)
        return result
