"""Reads a list or an object whose members are written as more tags."""

from typing import NamedTuple

import regex

from shoal.engine.chat.formats.description import KEY, ValueForm
from shoal.engine.chat.reading.patterns import Alphabet
from shoal.engine.chat.reading.values import quoted, typed
from shoal.engine.chat.schemas import ValueSchema

_MAX_DEPTH = 32


class NestedTags(NamedTuple):
    form: ValueForm
    item_key: str
    opener: "regex.Pattern[str]"
    alphabet: Alphabet

    def tags(self, key: str) -> tuple[str, str]:
        opener, closer = (
            self.alphabet.signed(side) for side in (self.form.opener, self.form.closer)
        )
        return opener.strip().replace(KEY, key), closer.replace(KEY, key)

    def as_json(self, text: str, wanted: ValueSchema, depth: int = 0) -> str:
        types = wanted.types()
        if not text and types and "string" not in types:
            return "[]" if "array" in types else "{}" if "object" in types else "null"
        may_nest = depth < _MAX_DEPTH and (not types or types & {"array", "object"})
        if not (members := self._members(text) if may_nest else []):
            return typed(text.translate(self.alphabet.spelt), wanted, may_be_bare=True)
        if all(key == self.item_key for key, _ in members) and (not types or "array" in types):
            items = (self.as_json(v, wanted.item(i), depth + 1) for i, (_, v) in enumerate(members))
            return f"[{', '.join(items)}]"
        pairs = (f"{quoted(k)}: {self.as_json(v, wanted.member(k), depth + 1)}" for k, v in members)
        return f"{{{', '.join(pairs)}}}"

    def _members(self, text: str) -> list[tuple[str, str]]:
        """Each one's key and text. None at all if `text` is anything but tags."""
        members, position = [], 0
        while found := self.opener.match(text, position):
            opener, closer = self.tags(found["key"])
            position, depth = found.end(), 1
            while depth:
                if (end := text.find(closer, position)) < 0:
                    return []
                depth += text.count(opener, position, end) - 1
                position = end + len(closer)
            members.append((found["key"], text[found.end() : position - len(closer)]))
        return [] if text[position:].strip() else members
