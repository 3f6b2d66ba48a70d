"""How often a drafter's next guess is right, by the run of right tokens that it extends."""

from collections.abc import Callable

LONGEST_RUN = 32  # longer runs count as this one
_LEAST_CHANCE = 0.2  # a guess that is less likely is not offered
_PRIOR_WEIGHT = 4.0  # in guesses
_REQUEST_MEMORY, _ENGINE_MEMORY = 64, 1024  # in guesses, for each class of runs

# Runs of like length share their counts: 0, 1, 2, 3, 4-5, 6-7, 8-11, 12-15, 16-31, 32.
_CLASS_STARTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, LONGEST_RUN)
_CLASS_OF = [sum(start <= run for start in _CLASS_STARTS) - 1 for run in range(LONGEST_RUN + 1)]


class Acceptance:
    """One engine's record of a kind of drafter, or one choice's, which starts from the engine's.

    A run is the length of a lookup's match, or the number of guesses that come before this one.
    """

    def __init__(self, prior: "Acceptance | Callable[[int], float]") -> None:
        self._parent = prior if isinstance(prior, Acceptance) else None
        self._prior: Callable[[int], float] = prior.rate if isinstance(prior, Acceptance) else prior
        self._memory = _REQUEST_MEMORY if self._parent else _ENGINE_MEMORY
        self._num_right = [0.0] * len(_CLASS_STARTS)
        self._num_tried = [0.0] * len(_CLASS_STARTS)

    def rate(self, run: int) -> float:
        index = _CLASS_OF[min(run, LONGEST_RUN)]
        right = self._num_right[index] + _PRIOR_WEIGHT * self._prior(run)
        return right / (self._num_tried[index] + _PRIOR_WEIGHT)

    def chances(self, run: int, most: int) -> list[float]:
        """For each of the next guesses, the chance that it and all before it are right."""
        chances: list[float] = []
        chance = 1.0
        for longer in range(run, run + most):
            chance *= self.rate(longer)
            if chance < _LEAST_CHANCE:
                break
            chances.append(chance)
        return chances

    def observe(self, run: int, was_right: bool) -> None:
        index = _CLASS_OF[min(run, LONGEST_RUN)]
        kept = 1 - 1 / self._memory
        self._num_right[index] = kept * self._num_right[index] + was_right
        self._num_tried[index] = kept * self._num_tried[index] + 1
        if self._parent:
            self._parent.observe(run, was_right)
