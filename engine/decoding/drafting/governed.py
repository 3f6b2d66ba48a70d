"""The seam between automatic drafters and the governor."""

from typing import Protocol

from shoal.engine.decoding.branch import Branch
from shoal.engine.decoding.choice import ChoiceWriter
from shoal.engine.decoding.drafting.governor import MOST_GUESSES, Governor
from shoal.engine.decoding.tasks import Bid, Steps

# Waiting for a token holds up every request's next step, so a draft must be likely to follow.
_CHANCE_WORTH_WAITING = 0.5


class AutomaticDrafter(Protocol):
    """A `Drafter` that can tell, before it does the work, how good its guesses would be."""

    runs_model: bool

    def chances(self, branch: Branch, room: int) -> list[float]:
        """For up to `room` guesses, the chance that each is kept. `Acceptance` gives such lists."""

    def propose(self, branch: Branch, choice: ChoiceWriter, room: int) -> Steps[list[int]]:
        """At most `room` guesses, which is how many the governor finds worth checking."""

    def report(self, num_guessed: int, num_kept: int) -> None: ...


class Governed:
    """A `Drafter` that bids for a step's spare room with the most promising of its drafters."""

    def __init__(self, governor: Governor, drafters: list[AutomaticDrafter]) -> None:
        self._governor = governor
        self._drafters = drafters
        self._last = drafters[0]

    @property
    def is_awake(self) -> bool:
        return self._governor.takes_bids

    def needs_next_token(self, branch: Branch) -> bool:
        if not (self._governor.asynchronous and self._governor.takes_bids):
            return False
        # The first guess is of the token being drawn, so the draft would start with the second.
        seconds = (chance for each in self._drafters for chance in each.chances(branch, 2)[1:])
        return any(chance >= _CHANCE_WORTH_WAITING for chance in seconds)

    def propose(self, branch: Branch, choice: ChoiceWriter, room: int) -> Steps[list[int]]:
        best: list[float] = []
        for drafter in self._drafters:
            if sum(chances := drafter.chances(branch, min(room, MOST_GUESSES))) > sum(best):
                self._last, best = drafter, chances
        if not best or not (count := (yield Bid(best, branch.sequences, self._last.runs_model))):
            return []
        return (yield from self._last.propose(branch, choice, count))

    def report(self, num_guessed: int, num_kept: int) -> None:
        self._last.report(num_guessed, num_kept)
