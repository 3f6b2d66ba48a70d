"""Markup as a row of atoms: tokens, tags, words and signs. Whitespace between them is free."""

import re
from collections.abc import Iterable
from itertools import takewhile

_TAG = r"</?[^\s<>«]{1,64}>|\[/?[A-Z][A-Z_ ]{2,32}\]"
_OTHERS = rf"«\w+»|{_TAG}|</?[^\s<>«=]+|\w+|\S"


class Atoms:
    """`tokens` are the spellings that the tokenizer never splits."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = frozenset(tokens)
        known = "|".join(map(re.escape, sorted(self.tokens, key=len, reverse=True))) or "(?!)"
        self.token_pattern = re.compile(f"({known})")
        self._others = re.compile(rf"\s*(?:{_OTHERS})")

    def split(self, markup: str) -> list[str]:
        """Each has the whitespace before it."""
        atoms, space = [], ""
        for index, piece in enumerate(self.token_pattern.split(markup)):
            if index % 2:
                atoms.append(space + piece)
            else:
                atoms += self._others.findall(piece)
                space = trailing_space(piece)
        return atoms

    def bare(self, markup: str) -> list[str]:
        return [atom.lstrip() for atom in self.split(markup)]

    def is_tag(self, atom: str) -> bool:
        """Whether ordinary text is unlikely to have it."""
        return atom in self.tokens or re.fullmatch(_TAG, atom) is not None

    def is_marked(self, markup: str) -> bool:
        """Whether it has a tag, or the start of one. `[`, `{"` and `<` may all be prose."""
        return any(self.is_tag(a) or (a[0] == "<" and a[-1].isalnum()) for a in self.bare(markup))

    def starts_with_tag(self, markup: str) -> bool:
        return any(map(self.is_tag, self.bare(markup)[:1]))

    def shared_start(self, markup: str, other: str) -> str:
        count = _num_equal(self.bare(markup), self.bare(other))
        return "".join(self.split(markup)[:count])

    def shared_end(self, markup: str, other: str) -> str:
        count = _num_equal(self.bare(markup)[::-1], self.bare(other)[::-1])
        atoms = self.split(markup)
        return markup[len("".join(atoms[: len(atoms) - count])) :] if count else ""

    def after_shared(self, markup: str, other: str) -> str:
        return markup[len(self.shared_start(markup, other)) :]

    def starts_with(self, markup: str, start: str) -> bool:
        return not self.after_shared(start, markup).strip()

    def ends_with(self, markup: str, end: str) -> bool:
        return bool(end.strip()) and self.shared_end(end, markup).strip() == end.strip()

    def without_starts(self, markup: str, *starts: str) -> str:
        """Take each off in turn, if it is there."""
        for start in starts:
            if self.starts_with(markup, start):
                markup = self.after_shared(markup, start)
        return markup

    def without_end(self, markup: str, end: str) -> str:
        if not self.ends_with(markup, end):
            return markup
        return markup.removesuffix(self.shared_end(markup, end))


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def _num_equal(ours: list[str], theirs: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, ours, theirs)))
