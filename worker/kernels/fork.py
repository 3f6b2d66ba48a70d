"""Bodies that read the same hidden state side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.interface import Body, Kernels
from shoal.worker.kernels.operands import Batch, Norm


@dataclass(frozen=True, slots=True)
class ForkBranch:
    """after(body(before(x)))"""

    before: Norm | None
    body: Body
    after: Norm

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        if self.before:
            x = kernels.add_rms_norm(x, None, self.before)
        return kernels.add_rms_norm(self.body(x, batches, kernels, collective), None, self.after)


@dataclass(frozen=True, slots=True)
class Fork:
    """The sum of two branches."""

    first: ForkBranch
    second: ForkBranch

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        first = self.first(x, batches, kernels, collective)
        return first.add_(self.second(x, batches, kernels, collective))
