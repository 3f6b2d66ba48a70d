"""`stop_regex`: finds a match that ends in the newest text, without reading the rest again."""

import time
from typing import Any

import re2

from shoal.engine.errors import InvalidRequest

_REACH = 32  # bytes before the end of the text, in which a match may end
_MAX_INSTRUCTIONS = 43_000
_MAX_MEMORY = 2**24  # with less, RE2 cannot run the largest patterns backwards
# Matching runs on the step loop. Ordinary patterns take about a fiftieth of this.
_SECONDS_PER_SEARCH = 0.0005
_SECONDS_AT_FIRST = 0.25


class StopPattern:
    """One request's. Its choices share it, and so its allowance of time."""

    def __init__(self, pattern: str) -> None:
        self._whole = _compile(pattern.encode())
        if self._whole.programsize > _MAX_INSTRUCTIONS:
            raise InvalidRequest("stop_regex: the pattern is too large; repeat less")
        if self._whole.search(b""):
            raise InvalidRequest("stop_regex matches the empty string, so it would stop at once")
        # RE2 runs a pattern that is anchored at the end backwards, and stops once it cannot match.
        tail = rb")\C{0,%d}\z" % _REACH
        try:
            self._at_end = _compile(b"(?:" + pattern.encode() + tail)
        except InvalidRequest:  # it ends inside \Q
            self._at_end = _compile(b"(?:" + pattern.encode() + rb"\E" + tail)
        self._at_end.search(b"a")  # which builds the backward program now, off the step loop
        self._seconds_left = _SECONDS_AT_FIRST

    def matches_all_of(self, text: str) -> bool:
        return self._whole.fullmatch(text.encode()) is not None

    def find(self, text: bytes, num_seen: int) -> tuple[int, int] | None:
        """The span of the first match, given that none ends in the first `num_seen` bytes."""
        began = time.thread_time()
        ends = [*range(num_seen + _REACH, len(text), _REACH), len(text)]
        found = (self._at_end.search(text[:end]) for end in ends)
        starts = sorted(match.start() for match in found if match)
        first = next(filter(None, (self._whole.match(text, start) for start in starts)), None)
        self._seconds_left += _SECONDS_PER_SEARCH * len(ends) - (time.thread_time() - began)
        self._seconds_left = min(self._seconds_left, _SECONDS_AT_FIRST)
        if first is None and self._seconds_left < 0:
            raise InvalidRequest("stop_regex: the pattern takes too long to match; simplify it")
        return None if first is None else first.span()


def _compile(pattern: bytes) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = _MAX_MEMORY
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        (reason,) = error.args
        reason = reason.decode(errors="replace") if isinstance(reason, bytes) else reason
        raise InvalidRequest(f"stop_regex is not valid RE2 syntax: {reason[:200]!r}") from None
    finally:
        re2.purge()  # or the module keeps each pattern's memory after its request has gone
