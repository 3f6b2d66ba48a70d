"""Plain texts that a regex matches."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from shoal.engine.chat.formats.description import ARGUMENTS, KEY, NAME
from shoal.engine.chat.formats.probes import call_id

_PART = re.compile(
    r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|\(\?P?<\w+>|\(\?<?[=!]|\(\?\w*:|(?:[*+?]|\{\d*,?\d*\})[?+]?|.",
    re.DOTALL,
)
_HOLES = {"key": KEY, "value": ARGUMENTS}
_ANY_LETTER = "\0"
_ESCAPES = {"n": "\n", "t": "\t", "s": " ", "d": "0", "w": _ANY_LETTER, "S": _ANY_LETTER}
_ESCAPES |= dict.fromkeys("bAZ", "")


class Way(NamedTuple):
    alternative: int = 0  # counted round, where there are fewer
    has_optional_parts: bool = True


def sample(pattern: str, way: Way) -> str:
    """With a hole for each named group."""
    return _sample(iter(_PART.findall(pattern)), way).replace(_ANY_LETTER, "a")


def _sample(parts: Iterator[str], way: Way) -> str:
    alternatives: list[list[str]] = [[]]
    for part in parts:
        pieces = alternatives[-1]
        if part == ")":
            break
        if part == "|":
            alternatives.append([])
        elif part.startswith("("):
            inner, named = _sample(parts, way), re.fullmatch(r"\(\?P?<(\w+)>", part)
            hole = named and _HOLES.get(named[1], NAME if "name" in named[1] else None)
            pieces.append(hole or ("" if part[-1] in "=!" else inner))
        elif part[0] in "*+?{" and part != "{":
            pieces[-1:] = [_repeated(piece, part[0], way) for piece in pieces[-1:]]
        elif part[0] == "\\":
            pieces.append(_ESCAPES.get(part[1], part[1]))
        else:
            pieces.append("" if part in "^$" else _ANY_LETTER if part[0] in "[." else part)
    return "".join(alternatives[way.alternative % len(alternatives)])


def _repeated(piece: str, how: str, way: Way) -> str:
    if piece == _ANY_LETTER and how != "?":
        return call_id(0) if how != "*" or way.has_optional_parts else ""  # a learner's hole
    return "" if how in "*?" and (len(piece) < 2 or not way.has_optional_parts) else piece
