"""Finds stop strings and stop patterns in text that arrives in pieces."""

from collections.abc import Mapping, Sequence

from shoal.engine.options.model import Options
from shoal.engine.text.stop_pattern import StopPattern


def named_tokens(
    options: Options, pattern: StopPattern | None, tokens: Mapping[int, str]
) -> dict[int, str]:
    """Those of `tokens` that a stop spells out, or that the pattern is written to match whole."""
    regex = options.stop_regex or ""
    spelt = "\0".join([*(options.stop_strings or ()), regex.replace("\\", "")])
    return {
        token_id: text
        for token_id, text in tokens.items()
        if text in spelt or (pattern and text[:1] in regex and pattern.matches_all_of(text))
    }


class StopMatcher:
    """Holds back text that may be the start of a stop string.

    A pattern's match stays in the output, since its start is only known once it has been sent.
    No attribute is changed in place, so `copy.copy` forks it.
    """

    def __init__(
        self, stops: Sequence[str], pattern: StopPattern | None = None, include: bool = False
    ) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._first_chars = frozenset(stop[0] for stop in stops)
        self._pattern = pattern
        self._include = include
        self._held = ""
        self._hidden: frozenset[int] = frozenset()  # positions in the held text
        self._released = b""  # kept for the pattern alone

    def push(self, piece: str, *, hidden: bool = False) -> str:
        """Return the text that can be sent. After a match, that is all there will be.

        A `hidden` piece can match, and is sent only as part of a stop that is to be included.
        """
        if self._first_chars.isdisjoint(piece) and not (self._held or hidden or self._pattern):
            return piece
        text = self._held + piece
        if hidden:
            self._hidden = self._hidden.union(range(len(self._held), len(text)))
        if endings := self._endings(text):
            _, cut, self.matched = min(endings)
            self._held = ""
            before = max(cut - len(self.matched), 0) if self._include else cut
            return self._shown(text[:before]) + text[before:cut]
        cut = self._possible_start(text)
        self._held = text[cut:]
        if self._pattern is not None:
            self._released += text[:cut].encode()
        return self._shown(text[:cut])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._shown(held)

    def _shown(self, start: str) -> str:
        """`start` is the beginning of the held text, which it then leaves."""
        hidden = self._hidden
        if not hidden:
            return start
        self._hidden = frozenset(at - len(start) for at in hidden if at >= len(start))
        return "".join(char for at, char in enumerate(start) if at not in hidden)

    def _endings(self, text: str) -> list[tuple[int, int, str]]:
        """(order, where the output ends, what matched) for each match."""
        endings = [
            (start, start + len(stop) * self._include, stop)
            for stop in self._stops
            if (start := text.find(stop)) >= 0
        ]
        if self._pattern is not None:
            whole, num_released = self._released + text.encode(), len(self._released)
            if span := self._pattern.find(whole, num_released + len(self._held.encode())):
                end = len(whole[num_released : span[1]].decode(errors="ignore"))
                endings.append((end, end, whole[slice(*span)].decode(errors="ignore")))
        return endings

    def _possible_start(self, text: str) -> int:
        for start, char in enumerate(text):
            if char in self._first_chars:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
