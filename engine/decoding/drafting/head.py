"""Guesses the next tokens with the model's draft head."""

from shoal.engine.decoding.branch import Branch
from shoal.engine.decoding.choice import ChoiceWriter
from shoal.engine.decoding.drafting.governor import Governor
from shoal.engine.decoding.drafting.head_passes import HeadPasses, HeadProposal
from shoal.engine.decoding.generation import Generation
from shoal.engine.decoding.tasks import Propose, Steps
from shoal.engine.sampling.processors import common_filter

_MOST_GUESSES = 7  # heads are trained to look this far at most
_ASSUMED_RATE = 0.75
# Only drafts show how good the head is, so one that has been given up on is tried again.
_RETRY_STEPS = 128


class HeadDrafter:
    """An `AutomaticDrafter`."""

    runs_model = True

    def __init__(self, governor: Governor, passes: HeadPasses, generation: Generation) -> None:
        self._passes, self._generation = passes, generation
        self._filter = common_filter(generation.options)
        # A sampled token is harder to guess than the best one.
        kind = "head, sampling" if generation.options.samples else "head"
        self._acceptance = governor.acceptance(kind, lambda run: _ASSUMED_RATE)

    def chances(self, branch: Branch, room: int) -> list[float]:
        sequence = branch.sequences[0]
        if not self._passes.has_states_of(sequence):
            return []
        chances = self._acceptance.chances(0, _MOST_GUESSES)
        if self._passes.num_undrafted_steps > _RETRY_STEPS:
            chances = max(chances, [_ASSUMED_RATE])
        # A token that is still being drawn needs no guess: the head will start from it.
        return (chances if sequence.wants_step else [1.0, *chances])[:room]

    def propose(self, branch: Branch, choice: ChoiceWriter, room: int) -> Steps[list[int]]:
        # With the model's own random numbers, similar distributions give the same tokens.
        positions = range(choice.num_tokens, choice.num_tokens + room)
        uniforms = [self._generation.uniform(choice.index, position) for position in positions]
        proposal = HeadProposal(branch.sequences[0], uniforms, self._filter)
        guesses: list[int] = yield Propose(self._passes.propose, proposal)
        return guesses

    def report(self, num_guessed: int, num_kept: int) -> None:
        for depth in range(min(num_kept + 1, num_guessed)):
            self._acceptance.observe(depth, depth < num_kept)
