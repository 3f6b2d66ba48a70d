"""How long a step takes: a sum over the work in it, fitted to the steps that have run."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shoal.engine.scheduling.step import ScheduledStep

# Each kind of step has a window of its own, so that a long run of one forgets nothing of the other.
_PROMPT_STEPS, _DECODE_STEPS = 128, 64
_REFIT_STEPS = 4
_RIDGE = 1e-3  # shares the time out among terms that the steps so far cannot tell apart
_RATE_MEMORY = 0.95
_MOST_SLOWDOWN = 3.0


class Work(NamedTuple):
    """The size of one step, or of several added up."""

    steps: int = 0
    sequences: int = 0
    tokens: int = 0
    context_tokens: int = 0  # whose KV is read
    token_pairs: int = 0  # of a query and a key

    @classmethod
    def of_step(cls, spans: Iterable[tuple[int, int]]) -> "Work":
        """For a step that computes these (start, end) positions, one pair per sequence."""
        sequences = tokens = context_tokens = twice_the_pairs = 0
        for start, end in spans:
            sequences += 1
            tokens += end - start
            context_tokens += end
            twice_the_pairs += (end - start) * (start + end + 1)
        return cls(1, sequences, tokens, context_tokens, twice_the_pairs // 2)

    @classmethod
    def of_decoding(cls, steps: int, sequences: int, context_tokens: int) -> "Work":
        """For `steps` steps of one token each, starting from `context_tokens` in all."""
        read = steps * context_tokens + sequences * steps * (steps + 1) // 2
        return cls(steps, steps * sequences, steps * sequences, read, read)


class Costs(Protocol):
    def seconds(self, work: Work) -> float: ...


class Timing(Protocol):
    @property
    def slowdown(self) -> float: ...

    def costs(self) -> Costs | None: ...


class KnownCosts(NamedTuple):
    """The `Timing` of a simulated engine."""

    known: Costs
    slowdown: float = 1.0

    def costs(self) -> Costs:
        return self.known


class LinearCosts(NamedTuple):
    """Seconds for each unit of `Work`."""

    step_s: float
    sequence_s: float
    token_s: float
    context_token_s: float
    token_pair_s: float

    def seconds(self, work: Work) -> float:
        return sum([price * count for price, count in zip(self, work, strict=True)])


class StepTimes:
    """Times an engine's steps, whether it waits for each one or has several in flight.

    The time from one moment at which steps are known to have ended to the next is one
    measurement, of all the work that ended in between.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._since = 0.0
        self._in_flight: deque[Work] = deque(maxlen=_PROMPT_STEPS)
        self._prompts: deque[tuple[float, ...]] = deque(maxlen=_PROMPT_STEPS)  # work, then seconds
        self._decodes: deque[tuple[float, ...]] = deque(maxlen=_DECODE_STEPS)
        self._prompt_s = self._prompt_tokens = 0.0
        self._costs: LinearCosts | None = None
        self._unfitted = 0
        self._errors: deque[float] = deque(maxlen=2)  # of the last steps: measured over predicted

    @property
    def slowdown(self) -> float:
        """How much longer than predicted the last steps took, as when the host is shared."""
        return min(max([1.0, *self._errors]), _MOST_SLOWDOWN)

    @property
    def prompt_token_s(self) -> float:
        return self._prompt_s / max(self._prompt_tokens, 1)

    def begin_step(self) -> None:
        if not self._in_flight:
            self._since = self._clock()

    def end_step(self, step: ScheduledStep, in_flight: int | None) -> None:
        """`in_flight` is how many of the last steps may still be running, or None if unknown."""
        if step.chunks:
            self._in_flight.append(Work.of_step([(each.start, each.end) for each in step.chunks]))
        elif in_flight is None:  # nothing will wait for them
            self._in_flight.clear()
        if in_flight is None or len(self._in_flight) <= in_flight:
            return
        ended = [self._in_flight.popleft() for _ in range(len(self._in_flight) - in_flight)]
        began, self._since = self._since, self._clock()
        work = ended[0] if len(ended) == 1 else Work(*map(sum, zip(*ended, strict=True)))
        self.observe(work, self._since - began)

    def observe(self, work: Work, seconds: float) -> None:
        if seconds <= 0:
            return
        self._unfitted += 1
        if self._costs:
            self._errors.append(seconds / self._costs.seconds(work))
        if work.tokens < work.sequences + 8:  # a few more are drafts
            self._decodes.append((*work, seconds))
            return
        self._prompts.append((*work, seconds))
        self._prompt_s = _RATE_MEMORY * self._prompt_s + seconds
        self._prompt_tokens = _RATE_MEMORY * self._prompt_tokens + work.tokens

    def costs(self) -> LinearCosts | None:
        """None until it has seen a few steps. It is fitted only while prompts wait."""
        if self._prompts and self._unfitted >= _REFIT_STEPS:
            self._costs, self._unfitted = _fit([*self._prompts, *self._decodes]), 0
        return self._costs


def _fit(rows: list[tuple[float, ...]]) -> LinearCosts:
    """Errors are relative, so a step that stalled counts little."""
    table = np.array(rows)
    # With steps in flight, one may seem to take no time at all. That must not count for much.
    table /= np.maximum(table[:, -1:], np.median(table[:, -1]) / 2)
    work, seconds = table[:, :-1], table[:, -1]
    prices = _least_squares(work, seconds)
    if not (is_credible := 3 * seconds > work @ prices).all():
        prices = _least_squares(work[is_credible], seconds[is_credible])
    return LinearCosts(*prices.tolist())


def _least_squares(work: NDArray[np.float64], seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """With no negative price."""
    scales = np.linalg.norm(work, axis=0)
    work, kept = work / scales, [*range(len(scales))]
    gram, sums = work.T @ work + _RIDGE * np.eye(len(scales)), seconds @ work
    while (solution := np.linalg.solve(gram[np.ix_(kept, kept)], sums[kept])).min() < 0:
        del kept[solution.argmin()]
    prices = np.zeros(len(scales))
    prices[kept] = solution / scales[kept]
    return prices
