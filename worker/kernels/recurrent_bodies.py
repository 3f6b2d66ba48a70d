"""The bodies that carry a state from token to token. The state's cache group is the last."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.bodies import Merge
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import Batch, Convolution, Linear, Norm, Recurrence, StatePlace


@dataclass(frozen=True, slots=True)
class Recurrent:
    """A gated delta net, or Mamba-2."""

    opening: Linear  # queries, keys and values, then a gate for each value, then the steps
    convolution: Convolution
    rule: Recurrence
    head_norm: Norm | None
    output: Merge
    inputs: StatePlace  # the convolution's
    memory: StatePlace

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        channels, width = self.convolution.weight.shape[1], self.rule.value_dim
        ends = [channels, channels + len(self.rule.rates) * width]
        qkv, gates, steps = kernels.project(x, self.opening).tensor_split(ends, 1)
        qkv = kernels.convolve(qkv, self.convolution, self.inputs, batches[-1])
        mixed = kernels.recur(qkv, steps, self.rule, self.memory, batches[-1])
        if self.head_norm:
            mixed = kernels.add_rms_norm(mixed.view(-1, width), None, self.head_norm)
        gated = kernels.gate(mixed.view(gates.shape), gates, "silu")
        return self.output(gated, kernels, collective)


@dataclass(frozen=True, slots=True)
class ShortConvolution:
    opening: Linear  # the gates of the inputs, those of the outputs, and the inputs
    convolution: Convolution
    output: Merge
    inputs: StatePlace

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        before, after, values = kernels.project(x, self.opening).tensor_split(3, 1)
        values = kernels.gate(values, before, None)
        mixed = kernels.convolve(values, self.convolution, self.inputs, batches[-1])
        return self.output(kernels.gate(mixed, after, None), kernels, collective)
