"""Finds markup in text that is still arriving.

A marker token is read as one lone surrogate, which no decoded text has. So a marker that the model
merely spells out stays text.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import regex

from shoal.engine.chat.formats.atoms import Atoms
from shoal.engine.chat.formats.description import FILLER, ID, INDEX, KEY, NAME, Marker

_FIRST_SIGN = 0xD800
SIGNS = "\ud800-\udfff"
GAP = r"\s{0,64}+"
_NAME_LETTER = rf"""[^\s<>"'(){{}}\[\],={SIGNS}]"""
WRITABLE_NAME = regex.compile(rf"{_NAME_LETTER}+")
_HOLES = {
    NAME: rf"(?P<name>{_NAME_LETTER}{{1,256}})",
    KEY: rf"""(?P<key>(?!(?<=<)/)[^\n<>"{SIGNS}]{{1,256}}?)""",
    ID: r"[\w.:-]{0,64}",
    INDEX: r"\d{1,6}",
    FILLER: rf"[^<{SIGNS}]{{0,40}}?",
}
_BARE_KEY = rf"""(?P<key>[^\n,:=<>(){{}}'"{SIGNS}]{{1,256}}?)"""


def is_readable_key(key: str, opener: str) -> bool:
    return bool(regex.fullmatch(_BARE_KEY if opener.lstrip().startswith(KEY) else _HOLES[KEY], key))


class Alphabet:
    """Moves between markers' spellings and their signs."""

    def __init__(self, markers: Sequence[Marker]) -> None:
        self.atoms = Atoms(marker.spelling for marker in markers)
        signs = {marker: chr(_FIRST_SIGN + i) for i, marker in enumerate(markers)}
        self.sign_of_id = {marker.token_id: sign for marker, sign in signs.items()}
        self._sign_of = {marker.spelling: sign for marker, sign in signs.items()}
        self.spelt = {ord(sign): marker.spelling for marker, sign in signs.items()}
        self.unless_special = {
            ord(sign): "" if marker.is_special else marker.spelling
            for marker, sign in signs.items()
        }

    def signed(self, text: str) -> str:
        """As a model would write it, with a token for each marker."""
        return self.atoms.token_pattern.sub(lambda found: self._sign_of[found[0]], text)

    def pieces(self, markup: str) -> list[str]:
        """A regex for each atom."""
        atoms = self.atoms.bare(markup)
        pieces = [_HOLES.get(atom) or regex.escape(self.signed(atom)) for atom in atoms]
        for index in range(1, len(atoms) - 2):  # models quote an attribute as they please
            if atoms[index - 1 : index + 3] in (["=", '"', hole, '"'] for hole in (NAME, KEY)):
                pieces[index] = pieces[index + 2] = "[\"']?+"
        if atoms[:1] == [KEY]:
            pieces[0] = _BARE_KEY
        if atoms[-1:] == [NAME]:
            pieces[-1] += rf"(?={_NAME_LETTER.replace('^', '', 1)})"
        return pieces

    def expression(self, markup: str) -> str:
        return "".join(GAP + piece for piece in self.pieces(markup))

    def whole(self, markup: str, then: str = "") -> "MarkupPattern":
        return MarkupPattern(markup, regex.compile(self.expression(markup) + then))

    def any_start(self, markup: str) -> str:
        """A regex for as many of its atoms as are there, even none."""
        pieces = reversed(self.pieces(markup))
        return reduce(lambda inner, piece: f"(?:{GAP}{piece}{inner})?", pieces, "")

    def or_its_start(self, markup: str) -> "MarkupPattern":
        """For closing markup, which a model may leave unfinished."""
        start = self.any_start(markup).removesuffix("?")
        return self.whole(markup)._replace(start=regex.compile(start))

    def closing(self, markup: str) -> "MarkupPattern":
        is_distinct = self.atoms.starts_with_tag(markup)
        return self.or_its_start(markup) if is_distinct else self.whole(markup)


class MarkupPattern(NamedTuple):
    markup: str
    whole: "regex.Pattern[str]"
    start: "regex.Pattern[str] | None" = None  # enough of it to count

    def look(self, text: str, anchored: bool, has_more: bool) -> "regex.Match[str] | None":
        pattern = self.start or self.whole
        found = (
            pattern.match(text, partial=has_more)
            if anchored
            else earliest(pattern, text, 0, has_more)
        )
        if found is None or found.partial or self.start is None:
            return found
        return self.whole.match(text, found.start(), partial=has_more) or found


def earliest(
    pattern: "regex.Pattern[str]", text: str, start: int, has_more: bool
) -> "regex.Match[str] | None":
    """`search` would prefer a whole match to the beginning of an earlier one."""
    found = pattern.search(text, start, partial=has_more)
    if found is None or found.partial or not has_more:
        return found
    earlier = (pattern.match(text, at, partial=True) for at in range(start, found.start()))
    return next(filter(None, earlier), found)


class Found(NamedTuple):
    start: int  # the text before this has no markup, whatever comes
    pattern: MarkupPattern | None = None
    match: "regex.Match[str] | None" = None

    @property
    def end(self) -> int:
        return self.start if self.match is None else self.match.end()


def find(
    patterns: Iterable[MarkupPattern], text: str, *, has_more: bool, anchored: bool = False
) -> Found:
    """The earliest and then longest match, unless more text could give a better one."""
    undecided, best = len(text), Found(len(text))
    for pattern in patterns:
        match = pattern.look(text, anchored, has_more)
        if match is None:
            continue
        if match.partial:
            undecided = min(undecided, match.start())
        elif best.match is None or (match.start(), -match.end()) < (best.start, -best.end):
            best = Found(match.start(), pattern, match)
    return best if best.start < undecided or undecided == len(text) else Found(undecided)
