"""Cuts prompts by the time that they will take, so that the streams beside them stay smooth."""

import math
from bisect import bisect_right
from collections.abc import Collection
from typing import Literal

from shoal.engine.scheduling.sequence import Sequence
from shoal.engine.scheduling.step_costs import Costs, Timing, Work

TargetGap = float | Literal["auto", "off"]

# With "auto", a step may take this many times as long as one that only decodes...
_AUTO_STRETCH = 2
# ...or this long, which readers do not notice. A GPU needs long chunks to be efficient.
_AUTO_LEAST_GAP_S = {"cpu": 0.04, "cuda": 0.1}
# However tight the target, prompts get this many tokens, and this share of the decodes' time.
_LEAST_TOKENS = 16
_LEAST_SHARE = 0.25


class StepBudget:
    """The time that one step has for prompts. This one has no bound."""

    is_spent = False

    def reach(self, sequence: Sequence, start: int, end: int) -> int:
        """Where a prompt's chunk has to end. That is `start` once the time is spent."""
        return end

    def spend(self, start: int, end: int, attached_len: int) -> None: ...


UNBOUNDED = StepBudget()


class _TimedBudget(StepBudget):
    def __init__(self, costs: Costs, work: Work, limit_s: float) -> None:
        self._costs, self._work, self._limit_s = costs, work, limit_s
        self._cut_at = -1

    def reach(self, sequence: Sequence, start: int, end: int) -> int:
        if self.is_spent:
            return start
        ends = range(start + _LEAST_TOKENS + 1, end + 1)
        fitting = bisect_right(ends, self._limit_s, key=lambda at: self._seconds_with(start, at))
        if fitting == len(ends):
            return end
        cut = ends.start + fitting - 1
        for image in sequence.inputs.images:  # tokens that attend to each other cannot be parted
            for first, stop in image.runs if image.is_bidirectional else ():
                cut = stop if first <= start < cut < stop else cut
        self._cut_at = min(cut, end)
        return self._cut_at

    def spend(self, start: int, end: int, attached_len: int) -> None:
        self._work = _with(self._work, start, end)
        if attached_len:
            self._work = _with(self._work, 0, attached_len)
        # No later prompt may pass one that was cut, as that one has yet to get all of its blocks.
        self.is_spent = end == self._cut_at or self._seconds_with(0, _LEAST_TOKENS) > self._limit_s

    def _seconds_with(self, start: int, end: int) -> float:
        return self._costs.seconds(_with(self._work, start, end))


class Smoothing:
    """In a pipeline, a gap lasts one step for each stage."""

    def __init__(
        self,
        target_gap_s: TargetGap = "off",
        timing: Timing | None = None,
        device: str = "cpu",
        stages: int = 1,
    ) -> None:
        self._target, self._timing, self._stages = target_gap_s, timing, stages
        self._least_gap_s = _AUTO_LEAST_GAP_S[device]

    @property
    def longest_decoding_s(self) -> float:
        """That a step may spend on its streams, and still keep a target that was given."""
        return math.inf if isinstance(self._target, str) else self._target / (1 + _LEAST_SHARE)

    def costs(self) -> Costs | None:
        """What prompts are being cut by, if they are."""
        return None if self._target == "off" or self._timing is None else self._timing.costs()

    def budget(self, running: Collection[Sequence], width: int) -> StepBudget:
        """`width` is how many sequences will decode once the prompts at hand have been read."""
        if self._target == "off" or self._timing is None:
            return UNBOUNDED
        streams = [sequence for sequence in running if is_stream(sequence)]
        if not streams or (costs := self._timing.costs()) is None:
            return UNBOUNDED
        context = sum([sequence.num_computed for sequence in streams]) // len(streams)
        work = self._decoding(len(streams), context)
        guesses = sum([max(each.num_uncomputed - 1, 0) for each in streams])
        work = work._replace(
            tokens=work.tokens + guesses, token_pairs=work.token_pairs + guesses * context
        )
        if self._target == "auto":
            # By the few streams at the start of a burst, its prompts would be read in tiny steps.
            usual_s = costs.seconds(self._decoding(max(width, len(streams)), context))
            limit_s = max(_AUTO_STRETCH * usual_s, self._least_gap_s / self._stages)
        else:
            limit_s = self._target / self._stages
        limit_s /= self._timing.slowdown
        return _TimedBudget(costs, work, max(limit_s, (1 + _LEAST_SHARE) * costs.seconds(work)))

    def _decoding(self, streams: int, context: int) -> Work:
        count = -(-streams // self._stages)
        return Work.of_decoding(1, count, count * context)


def is_stream(sequence: Sequence) -> bool:
    """Whether a running sequence has only its last token, and any guesses, to compute."""
    return 0 < sequence.num_computed >= len(sequence.token_ids) - sequence.num_tentative - 1


def _with(work: Work, start: int, end: int) -> Work:
    """The same step with one more chunk."""
    chunk = Work.of_step([(start, end)])
    return Work(1, *[a + b for a, b in zip(work[1:], chunk[1:], strict=True)])
