"""Gemma's per-layer embeddings: each layer takes in a short vector that depends on the token."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import Batch, Linear


@dataclass(frozen=True, slots=True)
class GatedInput:
    """output(gelu(gate(x)) * inputs). It is small, so every rank computes all of it."""

    gate: Linear
    inputs: Tensor  # [the most tokens of a step, width], which the model fills before each step
    output: Linear

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        gates = kernels.gelu_tanh(kernels.project(x, self.gate))
        return kernels.project(gates.mul_(self.inputs[: len(x)]), self.output)
