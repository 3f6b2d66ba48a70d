"""An encoder's layers, in the kernels' operations, on one rank's slice of the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.bodies import Merge
from shoal.worker.kernels.encoding import LayerNorm, WholeAttention
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import Batch, Linear

# (first states [T, hidden], their texts) -> the last ones. It may overwrite the first.
EncoderPass = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True, slots=True)
class EncoderLayer:
    """Attention and an MLP. Each is added to the residual, and the sum's norm is read next."""

    qkv: Linear
    attention: WholeAttention
    output: Merge
    attention_norm: LayerNorm
    up: Linear
    factors: Linear | None  # of a gated MLP
    down: Merge
    mlp_norm: LayerNorm


@dataclass(frozen=True, slots=True)
class Encoder:
    layers: Sequence[EncoderLayer]
    activation: str
    norms_residual: bool  # whether each norm's result takes the residual's place
    first_only: bool  # whether only the first token of each text is wanted

    def run(self, kernels: Kernels, collective: Collective, x: Tensor, texts: Batch) -> Tensor:
        residual = x
        for layer in self.layers:
            attended = kernels.attend_whole(kernels.linear(x, layer.qkv), layer.attention, texts)
            if self.first_only and layer is self.layers[-1]:
                firsts = texts.query_starts[:-1]
                attended, residual = attended[firsts], residual[firsts]
            update = layer.output(attended, kernels, collective)
            x = kernels.add_layer_norm(residual, update, layer.attention_norm)
            residual = x if self.norms_residual else residual
            inner = elementwise(kernels, self.activation, kernels.linear(x, layer.up))
            if layer.factors:
                inner *= kernels.linear(x, layer.factors)
            update = layer.down(inner, kernels, collective)
            x = kernels.add_layer_norm(residual, update, layer.mlp_norm)
            residual = x if self.norms_residual else residual
        return x


def elementwise(kernels: Kernels, name: str, x: Tensor) -> Tensor:
    """It may overwrite `x`. torch's own functions round an element by its place in the batch."""
    match name:
        case "gelu":
            return kernels.gelu(x)
        case "gelu_tanh":
            return kernels.gelu_tanh(x)
        case "tanh":
            return kernels.soft_cap(x, 1.0)
        case "relu":
            return x.relu_()
        case "sigmoid" | "silu":
            return kernels.gate(torch.ones_like(x), x, name)
    return x
