"""Which guesses pay for themselves in steps that also read prompts.

Such a step has no idle arithmetic, so every guess takes time from the prompts. But a guess reads
its sequence's KV together with the token before it, and one that is kept saves a later step from
reading all that again. After a long context, that is most of what a token costs.
"""

from collections.abc import Sequence

from shoal.engine.decoding.tasks import Bid
from shoal.engine.scheduling.step_costs import Costs, Work

_MARGIN = 1.25  # for the error of the fitted costs
_HIGHEST_BREAK_EVEN = 0.5  # above it, too little could be gained to pay for the lookups
_MOST_SHARE = 0.6  # of the decodes' own time, so that a smooth step still has room for prompts


class BesidePrompts:
    def __init__(self, costs: Costs, contexts: Sequence[int]) -> None:
        """`contexts` are the lengths of the sequences that are decoding."""
        self._costs, self._contexts = costs, contexts

    @property
    def may_pay(self) -> bool:
        return self._break_even(max(self._contexts)) < _HIGHEST_BREAK_EVEN

    def grant(self, bids: list[Bid], room: int, longest_s: float) -> list[int]:
        """How many guesses each may add: `room` in all, and `longest_s` with the decodes."""
        offers = []
        for index, bid in enumerate(bids):
            if bid.runs_model:  # its passes are not in the costs
                continue
            context = len(bid.sequences[0].token_ids)
            least, seconds = self._break_even(context), self._guess_s(context)
            offers += [(least / chance, index, seconds) for chance in bid.chances if chance > least]
        decoding = Work.of_decoding(1, len(self._contexts), sum(self._contexts))
        decoding_s, counts = self._costs.seconds(decoding), [0] * len(bids)
        seconds_left = min(_MOST_SHARE * decoding_s, longest_s - decoding_s)
        for _, index, seconds in sorted(offers):
            width = len(bids[index].sequences)
            room, seconds_left = room - width, seconds_left - width * seconds
            if room < 0 or seconds_left < 0:
                break
            counts[index] += 1
        return counts

    def _guess_s(self, context: int) -> float:
        return self._costs.seconds(Work(sequences=1, tokens=1, token_pairs=context))

    def _break_even(self, context: int) -> float:
        """The chance of being kept at which a guess costs as much as it saves."""
        guess_s = self._guess_s(context)
        if not guess_s:  # the steps so far have not shown what a token costs
            return 1.0
        return _MARGIN * guess_s / (guess_s + self._costs.seconds(Work(context_tokens=context)))
