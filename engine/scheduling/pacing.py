"""Spreads the work over the steps that a pipeline has in flight.

One step with all of it would keep one stage busy at a time, and so would one step that is much
longer than the others.
"""

from itertools import chain

from shoal.engine.scheduling.filling import Filling
from shoal.engine.scheduling.roster import Roster
from shoal.engine.scheduling.sequence import Sequence

_ROUNDS = 4  # through all the stages, over which the prompts at hand are spread
_LEAST_SHARE = 16  # but a step may always have one in so many of the most tokens for them


class Pacing:
    def __init__(self, roster: Roster, stages: int) -> None:
        self._roster, self._stages = roster, stages
        self.depth = stages  # the most steps in flight; with more, each would be less efficient

    def trim(self, filling: Filling, wanting: list[Sequence]) -> list[Sequence]:
        """Bound the step's tokens, and leave out the running sequences that can take the next."""
        if self._stages == 1:
            return wanting
        num_decoding = sum(not sequence.is_prefilling for sequence in self._roster.running)
        decodes = [sequence for sequence in wanting if not sequence.is_prefilling]
        share = -(-num_decoding // self._stages)
        tokens = sum(sequence.num_uncomputed for sequence in decodes[:share])
        if not self._roster.images.sequences:  # an image may need a whole step
            filling.tokens_left = min(filling.tokens_left, tokens + self._prompt_tokens())
        later = set(decodes[share:])
        return [sequence for sequence in wanting if sequence not in later]

    def _prompt_tokens(self) -> int:
        roster, steps, at_hand = self._roster, _ROUNDS * self._stages, 0
        most = roster.capacity.max_batch_tokens
        for sequence in chain(roster.running, roster.waiting):
            at_hand += sequence.num_uncomputed * sequence.is_prefilling
            if at_hand > steps * most:
                break
        return max(-(-at_hand // steps), -(-most // _LEAST_SHARE))
