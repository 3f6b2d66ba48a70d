"""Finds stop strings and stop patterns in text that arrives in pieces."""

from collections.abc import Mapping, Sequence
from typing import Any

import re2

from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import Options


def compile_stop_pattern(pattern: str) -> Any:
    """RE2 matches in linear time, so no pattern can stall the step loop."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 2**20
    try:
        compiled = re2.compile(pattern, options)
    except re2.error as error:
        (reason,) = error.args
        reason = reason.decode(errors="replace") if isinstance(reason, bytes) else reason
        raise InvalidRequest(f"stop_regex is not valid RE2 syntax: {reason[:200]!r}") from None
    if compiled.search(""):
        raise InvalidRequest("stop_regex matches the empty string, so it would stop at once")
    return compiled


def named_tokens(options: Options, tokens: Mapping[int, str]) -> dict[int, str]:
    """Those of `tokens` that a stop spells out, or that the pattern is written to match whole."""
    regex = options.stop_regex or ""
    spelt = "\0".join([*(options.stop_strings or ()), regex.replace("\\", "")])
    pattern = compile_stop_pattern(regex) if regex else None
    return {
        token_id: text
        for token_id, text in tokens.items()
        if text in spelt or (pattern and text[:1] in regex and pattern.fullmatch(text))
    }


class StopMatcher:
    """Holds back text that may be the start of a stop string.

    A pattern's match stays in the output, since its start is only known once it has been sent.
    No attribute is changed in place, so `copy.copy` forks it.
    """

    def __init__(self, stops: Sequence[str], pattern: Any = None, include: bool = False) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._first_chars = frozenset(stop[0] for stop in stops)
        self._pattern = pattern
        self._include = include
        self._held = ""
        self._hidden: frozenset[int] = frozenset()  # positions in the held text
        self._released = ""  # kept for the pattern alone

    def push(self, piece: str, *, hidden: bool = False) -> str:
        """Return the text that can be sent. After a match, that is all there will be.

        A `hidden` piece can match, and is sent only as part of a stop that is to be included.
        """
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
            self._released += text[:cut]
        return self._shown(text[:cut])

    def flush(self) -> str:
        return self._shown(self._held)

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
        if self._pattern is not None and (match := self._pattern.search(self._released + text)):
            end = max(0, match.end() - len(self._released))
            endings.append((end, end, match.group()))
        return endings

    def _possible_start(self, text: str) -> int:
        for start, char in enumerate(text):
            if char in self._first_chars:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
