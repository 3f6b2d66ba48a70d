"""Keeps the parts of an answer that is not streamed, in little memory and within bounds."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from shoal.cluster.api.settings import Limits
from shoal.engine.errors import InvalidRequest, Overloaded
from shoal.engine.messages import TokenLogprob

_LARGE = 2**16  # whoever holds fewer log-probabilities is never refused for the others' sake
_REPLIES = 2  # of the largest size, that a gateway holds at once


class _PackedTop:
    """Reads as a list of (token id, log-probability), in a tenth of the memory."""

    __slots__ = ("_ids", "_values")

    def __init__(self, top: list[tuple[int, float]]) -> None:
        self._ids = array("i", [token_id for token_id, _ in top])
        self._values = array("d", [logprob for _, logprob in top])

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return zip(self._ids, self._values, strict=True)


def packed(entry: TokenLogprob) -> TokenLogprob:
    if len(entry.top) < 3:
        return entry
    return TokenLogprob(entry.token_id, entry.logprob, cast(Any, _PackedTop(entry.top)))


@dataclass(slots=True)
class HeldLogprobs:
    """How many a gateway's calls hold, until their replies have been written."""

    limits: Limits
    by_share: Counter[str] = field(default_factory=Counter)

    def add(self, share: str, count: int) -> None:
        self.by_share[share] += count
        if not self.by_share[share]:
            del self.by_share[share]

    def check(self, share: str, generated: int) -> None:
        """For a call that has `generated` of its output. Who holds most is the first refused."""
        limits = self.limits
        if generated > limits.max_reply_logprobs:
            raise InvalidRequest(
                f"logprobs: the reply is over the limit of {limits.max_reply_logprobs} "
                "log-probabilities (limits.max_reply_logprobs); stream it, or ask for fewer"
            )
        most = _REPLIES * (limits.max_reply_logprobs + limits.max_prompt_logprobs)
        total, own = self.by_share.total(), self.by_share[share]
        is_heavy = own * len(self.by_share) >= total or total > 2 * most
        if total > most and own > _LARGE and is_heavy:
            raise Overloaded("too many log-probabilities wait to be sent; stream, or try again")
