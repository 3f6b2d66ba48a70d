"""What the engine needs from whatever runs the model."""

from typing import Protocol

from torch import Tensor

from shoal.engine.plan import Capacity, StepPlan
from shoal.engine.sampling.ops import SamplingOps


class Runner(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def sampling_ops(self) -> SamplingOps: ...

    @property
    def asynchronous(self) -> bool:
        """Whether `run` returns before the work is done, so that planning ahead pays."""

    def run(self, plan: StepPlan, last_sampled: Tensor | None = None) -> Tensor:
        """Return float32 logits, [scored rows, vocabulary].

        `last_sampled` (int64, on the logits' device) resolves the plan's negative token ids.
        The caller may overwrite the result, and the next call may reuse its memory.
        """

    def check(self) -> None:
        """Raise if a rank has been lost, in which case the latest logits mean nothing."""
