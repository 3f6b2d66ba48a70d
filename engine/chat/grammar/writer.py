"""Collects the rules of one grammar in llguidance's Lark, and writes markup as such rules."""

import json
from collections.abc import Sequence

from shoal.engine.chat.formats.atoms import Atoms, leading_space, trailing_space
from shoal.engine.chat.formats.description import FILLER, ID, INDEX, Marker
from shoal.engine.options.model import ANY_ESCAPE
from shoal.engine.parsing import Json
from shoal.engine.text.lark import literal

ANY = "/(?s:.*)/"
SPACE = r"/[ \n]{0,4}/"

_HOLES = {ID: "/[A-Za-z0-9_]{9,40}/", INDEX: "/[0-9]{1,4}/", FILLER: "/[ A-Za-z]{0,12}/"}
# One way to space the JSON, so that a model cannot lose itself in whitespace.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EITHER_SPACING = _SPACING | {"item_separator": ", ?", "key_separator": ": ?"}
_MAX_SIZE = 2**24


class LarkWriter:
    """Its lexer never goes back, so text that is next to other text must be one terminal."""

    def __init__(self, markers: Sequence[Marker]) -> None:
        self.atoms = Atoms(marker.spelling for marker in markers)
        self._ids = {marker.spelling: marker.token_id for marker in markers}
        self._names: dict[tuple[str, str], str] = {}
        self._rules: list[str] = []
        self._size = self._count = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, ""])

    def new_name(self, kind: str = "rule") -> str:
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, head: str, body: str) -> None:
        self._size += len(body)
        if self._size > _MAX_SIZE:
            raise ValueError("its grammar is too large")
        self._rules.append(f"{head}: {body}")

    def rule(self, body: str, kind: str = "rule", flag: str = "") -> str:
        if (name := self._names.get((kind + flag, body))) is None:
            name = self._names[kind + flag, body] = self.new_name(kind)
            self.define(name + flag, body or '""')
        return name

    def either(self, alternatives: Sequence[str]) -> str:
        if not alternatives:
            raise ValueError("no value fits a part of the schema")
        return self.rule(" | ".join(each.strip() or '""' for each in alternatives))

    def terminal(self, body: str) -> str:
        return self.rule(body, "TEXT")

    def json(self, schema: Json, *, strict: bool, may_be_compact: bool = False) -> str:
        settings = (_EITHER_SPACING if may_be_compact else _SPACING) | {
            "lenient": not strict,
            "coerce_one_of": not strict,
            ANY_ESCAPE: True,
        }
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': settings})}")

    def markup(
        self, text: str, fill: dict[str, str] | None = None, before: str = "", after: str = ""
    ) -> str:
        """`before` and `after` are bodies of terminals, which become one with its own text."""
        parts, pieces = [], self.atoms.token_pattern.split(text)
        for index, piece in enumerate(pieces):
            own = ["" if index else before, _with_holes(piece, fill or {})]
            if index % 2:  # llguidance never lets a string match the token that models learn
                parts.append(f"<[{self._ids[piece]}]>")
            elif body := " ".join([*own, after if index == len(pieces) - 1 else ""]).strip():
                parts.append(self.terminal(body))
        return " ".join(parts)

    def spaced(self, text: str, *, ends: bool = False) -> str:
        """Where a template has whitespace around markup, a model may write a little, or none."""
        before = SPACE if leading_space(text) else ""
        if not ends:
            return self.markup(text.lstrip(), before=before)
        after = SPACE if text.strip() and trailing_space(text) else ""
        return self.markup(text.strip(), before=before, after=after)

    def text_until(
        self, markup: str, text: str = ANY, fill: dict[str, str] | None = None, after: str = ""
    ) -> str:
        """Free text, which ends at the first tag of `markup`, and then the rest of that."""
        markup = markup.lstrip()
        atoms = self.atoms.split(markup)
        if atoms[0] in self._ids:
            return f"{self.terminal(text)} {self.markup(markup, fill, after=after)}"
        count = 1
        while count < len(atoms) and not (
            self.atoms.is_tag(atoms[count - 1].lstrip()) or atoms[count].lstrip() in self._ids
        ):
            count += 1
        start = "".join(atoms[:count])
        lazy = self.rule(f"({text}) {_with_holes(start, fill or {})}", flag="[lazy]")
        return f"{lazy} {self.markup(markup[len(start) :], fill, after=after)}"


def _with_holes(text: str, fill: dict[str, str]) -> str:
    """Holes are filled last, so that a caller's text is never taken for markup."""
    first, *rest = text.split("«")
    parts = [first and literal(first)]
    for piece in rest:
        name, _, after = piece.partition("»")
        parts += [
            (_HOLES | fill).get(f"«{name}»") or literal(f"«{name}»"),
            after and literal(after),
        ]
    return " ".join(filter(None, parts))
