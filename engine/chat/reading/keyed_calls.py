"""Reads a call whose arguments come one by one, and writes them as one JSON object."""

import json
from functools import lru_cache

import regex

from shoal.engine.chat import schemas
from shoal.engine.chat.formats.atoms import leading_space, trailing_space
from shoal.engine.chat.formats.description import KEY, CallFormat, KeyedArguments, ValueForm
from shoal.engine.chat.reading.nesting import Nesting
from shoal.engine.chat.reading.patterns import GAP, SIGNS, Alphabet, MarkupPattern, find
from shoal.engine.chat.reading.values import quoted, typed, unescaped
from shoal.engine.parsing import Json

_SCALAR = regex.compile(rf"[^\s,)\]}}{SIGNS}]*")
_WHOLE_ESCAPE = r"\\(?:u.{4}|x.{2}|U.{8}|[^uxU])"
_LONGEST_NULL = len("None")
_MAX_DEPTH = 32


class KeyedPatterns:
    """For one format. Requests share it."""

    def __init__(self, calls: CallFormat, syntax: KeyedArguments, alphabet: Alphabet) -> None:
        self.syntax, self.alphabet = syntax, alphabet
        self.inner_quote = alphabet.signed(syntax.inner_quote)
        separator = f"(?:{alphabet.expression(syntax.separator)})?"
        openers = {form: separator + alphabet.expression(form.opener) for form in syntax.forms}
        self.forms = {MarkupPattern(f.opener, regex.compile(o)): f for f, o in openers.items()}
        later = [alphabet.expression(syntax.separator + form.opener) for form in syntax.forms]
        atoms = alphabet.atoms.bare(calls.end)
        # Its first token is proof enough, and its last tag is all that a careless model writes.
        count = next((i + 1 for i, a in enumerate(atoms) if a in alphabet.atoms.tokens), len(atoms))
        ends = [
            " ".join(atoms[:count]),
            calls.next or "",
            *filter(alphabet.atoms.is_tag, atoms[-1:]),
        ]
        followers = [*later, *(alphabet.expression(end) for end in ends if end.strip())]
        self._followers = "|".join([*followers, rf"{alphabet.any_start(calls.end)}{GAP}\Z"])
        self._unclosed = rf"|(?={alphabet.expression(calls.end)}{GAP}\Z)" if atoms else ""
        self.closer = lru_cache(maxsize=256)(self._closer)
        for form in syntax.forms:
            self.closer(form)

    def _closer(self, form: ValueForm) -> "regex.Pattern[str]":
        """A value may hold its own closer, so one counts only before what may follow it."""
        padding = regex.escape(leading_space(form.closer))
        core = GAP.join(self.alphabet.pieces(form.closer)).replace("?P<key>", "?P<closed>")
        closer = f"(?:{padding})?{core}" if core else padding
        return regex.compile(f"{closer}(?={self._followers}){self._unclosed}")


class KeyedReader:
    def __init__(self, name: str, schema: Json, patterns: KeyedPatterns) -> None:
        self.name: str | None = name
        self.is_done = False
        self._schema = schema
        self._patterns = patterns
        self._lead = "{"
        self._form: ValueForm | None = None  # of the value that is being read
        self._key = self._padding = self._value = ""
        self._allowed: frozenset[str] = frozenset()
        self._is_streaming = False
        self._nesting = Nesting()

    def read(self, text: str, *, has_more: bool, is_cut: bool) -> tuple[str, str]:
        written = ""
        while not self.is_done:
            form = self._form
            if form is None:
                new, text = self._read_key(text, has_more or is_cut)
            else:
                new, text = self._read_value(form, text, has_more, is_cut)
            written += new
            if self._form is form:
                break
        return written, text

    def _read_key(self, text: str, is_unfinished: bool) -> tuple[str, str]:
        forms = self._patterns.forms
        found = find(forms, text, has_more=is_unfinished, anchored=True)
        if found.pattern is None or found.match is None:
            self.is_done = not is_unfinished or found.start > 0
            return ("{}" if self._lead == "{" else "}") if self.is_done else "", text
        self._form = form = forms[found.pattern]
        self._key = found.match["key"]
        self._padding, self._value = trailing_space(form.opener), ""
        self._nesting = Nesting(f"\"'{self._patterns.inner_quote[:1]}")
        wanted = schemas.types_of(self._value_schemas(), self._schema)
        self._allowed = wanted.intersection(form.types) or wanted or frozenset(form.types)
        lead, self._lead = self._lead, ", "
        return f"{lead}{quoted(self._key)}: ", text[found.end :]

    def _read_value(
        self, form: ValueForm, text: str, has_more: bool, is_cut: bool
    ) -> tuple[str, str]:
        if has_more and self._padding.startswith(text) and self._padding != text:
            return "", text
        text, self._padding = text.removeprefix(self._padding), ""
        if form.is_escaped:
            count, end = _quoted_span(text, form.closer)
        elif form.closer or "string" in form.types:
            count, end = self._tagged_span(form, text, has_more or is_cut)
        else:
            count, end = self._literal_span(text, has_more or is_cut)
        self._value += text[:count]
        written = self._streamed(form)
        if end is None:
            return written, text[count:]
        written += '"' if self._is_streaming else self._whole(form)
        self._form, self._is_streaming = None, False
        return written, text[end:]

    def _streamed(self, form: ValueForm) -> str:
        """What is surely a string is sent as it comes."""
        is_long = len(self._value) > _LONGEST_NULL
        is_string = self._allowed == {"string"} or (is_long and self._allowed == {"string", "null"})
        if not (self._is_streaming or (is_string and "string" in form.types)):
            return ""
        value, self._value = self._value.translate(self._patterns.alphabet.spelt), ""
        opening, self._is_streaming = "" if self._is_streaming else '"', True
        return opening + (unescaped(value) if form.is_escaped else quoted(value)[1:-1])

    def _whole(self, form: ValueForm) -> str:
        patterns = self._patterns
        if patterns.syntax.item_key:
            return self._nested(form, self._value, self._value_schemas(), 0)
        text = self._value.translate(patterns.alphabet.spelt)
        if form.is_escaped:
            text = json.loads(f'"{unescaped(text)}"').encode(errors="replace").decode()
        is_bare, quote = "string" in form.types, patterns.syntax.inner_quote
        return typed(text, self._allowed, may_be_bare=is_bare, inner_quote=quote)

    def _value_schemas(self) -> list[object]:
        return schemas.members([self._schema], self._schema, self._key)

    def _tagged_span(self, form: ValueForm, text: str, has_more: bool) -> tuple[int, int | None]:
        """How much of `text` is surely value, and where the closer ends if it has come."""
        closer, position = self._patterns.closer(form), 0
        while found := closer.search(text, position, partial=has_more):
            # While more may come, a match must not lean on the end of the text.
            if found.partial or (has_more and closer.match(text + "\0", found.start()) is None):
                return found.start(), None
            if self._is_real_closer(form, found, self._value + text[: found.start()]):
                return found.start(), found.end()
            position = found.start() + 1
        return len(text), None

    def _is_real_closer(self, form: ValueForm, found: "regex.Match[str]", value: str) -> bool:
        groups = found.groupdict()
        if groups.get("closed") is not None:
            opener, closer = self._tags(form, self._key)
            return groups["closed"] == self._key and value.count(opener) <= value.count(closer)
        if len(form.closer.strip()) > 1 or groups["key"] is None:
            return True
        known = schemas.keys_of(self._schema)  # as a mere quote or line break proves little
        return groups["key"] in known or not known

    def _literal_span(self, text: str, is_unfinished: bool) -> tuple[int, int | None]:
        if self._nesting.depth or text.lstrip()[:1] in ("[", "{", "("):
            self._nesting, count, reached = self._nesting.advance(text, until=(0,))
            return count, count if reached else None
        start = len(leading_space(text))
        count = start + len(next(iter(_SCALAR.findall(text, start)), ""))
        return (0, None) if count == len(text) and is_unfinished else (count, count)

    def _tags(self, form: ValueForm, key: str) -> tuple[str, str]:
        signed = self._patterns.alphabet.signed
        return signed(form.opener).replace(KEY, key).strip(), signed(form.closer).replace(KEY, key)

    def _nested(self, form: ValueForm, text: str, wanted: list[object], depth: int) -> str:
        """A value whose members are more tags."""
        root, item_key = self._schema, self._patterns.syntax.item_key
        allowed = schemas.types_of(wanted, root)
        may_nest = depth < _MAX_DEPTH and (not allowed or allowed & {"array", "object"})
        children = self._children(form, text) if may_nest else None
        if not text and allowed and "string" not in allowed:
            return "[]" if "array" in allowed else "{}" if "object" in allowed else "null"
        if not children:
            return typed(text.translate(self._patterns.alphabet.spelt), allowed, may_be_bare=True)
        if all(key == item_key for key, _ in children) and (not allowed or "array" in allowed):
            listed = (
                self._nested(form, inner, schemas.items(wanted, root, index), depth + 1)
                for index, (_, inner) in enumerate(children)
            )
            return f"[{', '.join(listed)}]"
        named = (
            f"{quoted(key)}: "
            + self._nested(form, inner, schemas.members(wanted, root, key), depth + 1)
            for key, inner in children
        )
        return f"{{{', '.join(named)}}}"

    def _children(self, form: ValueForm, text: str) -> list[tuple[str, str]] | None:
        children, position = [], 0
        pattern = next(iter(self._patterns.forms)).whole
        while found := pattern.match(text, position):
            opener, closer = self._tags(form, found["key"])
            position, depth = found.end(), 1
            while depth:
                if (end := text.find(closer, position)) < 0:
                    return None
                depth += text.count(opener, position, end) - 1
                position = end + len(closer)
            children.append((found["key"], text[found.end() : position - len(closer)]))
        return None if text[position:].strip() else children


def _quoted_span(text: str, quote: str) -> tuple[int, int | None]:
    inside = regex.match(rf"(?s)(?:[^\\{quote}]|{_WHOLE_ESCAPE})*+", text)
    count = inside.end() if inside else 0
    return count, count + 1 if text.startswith(quote, count) else None
