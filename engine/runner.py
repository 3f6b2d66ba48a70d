"""What the engine needs from whatever runs the model."""

from typing import NamedTuple, Protocol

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


class StagedRunner(Runner, Protocol):
    """One whose layers are divided into stages, so that it can work on several steps at once."""

    def launch(self, plan: StepPlan) -> int:
        """Start a step, and return its number. Each stage runs steps in this order."""

    def finish(self, number: int) -> Tensor:
        """Wait for the oldest step. Its logits are as `run` gives them."""


class HeadShape(NamedTuple):
    group: int  # the cache group in whose blocks a draft head keeps its KV
    max_drafting: int  # sequences at once


class HeadRunner(Runner, Protocol):
    """A runner with a draft head. The plans that the head runs have only its own cache group."""

    def store_for_head(self, plan: StepPlan, last_sampled: Tensor | None) -> None:
        """Write the head's KV for the last `run`, whose plan this is but for two fields.

        Each of `token_ids` is the token that followed, and drafts start from `scored_rows`.
        """

    def draft_with_head(self, plan: StepPlan, last_sampled: Tensor | None) -> Tensor:
        """As `run`, one token a sequence. Each goes on from its scored row of the call before."""
