"""Reads a call whose arguments come one by one, and writes them as one JSON object."""

import json
from collections.abc import Mapping
from functools import lru_cache

import regex

from shoal.engine.chat.formats.atoms import leading_space, trailing_space
from shoal.engine.chat.formats.description import CallFormat, KeyedArguments, ValueForm
from shoal.engine.chat.reading.nested_tags import NestedTags
from shoal.engine.chat.reading.nesting import Nesting
from shoal.engine.chat.reading.patterns import GAP, SIGNS, Alphabet, MarkupPattern, earliest, find
from shoal.engine.chat.reading.values import quoted, typed, unescaped
from shoal.engine.chat.schemas import ValueSchema
from shoal.engine.parsing import Json

_SCALAR = regex.compile(rf"[^\s,)\]}}{SIGNS}]*")
_WHOLE_ESCAPE = r"\\(?:u.{4}|x.{2}|U.{8}|[^uxU])"
_LONGEST_NULL = len("None")
_QUOTE = "\udfff"  # stands for a format's own quote, which may be several letters


class KeyedPatterns:
    """For one format. Requests share it."""

    def __init__(self, calls: CallFormat, syntax: KeyedArguments, alphabet: Alphabet) -> None:
        self.syntax, self.alphabet = syntax, alphabet
        self.inner_quote = alphabet.signed(syntax.inner_quote)
        separator = f"(?:{alphabet.expression(syntax.separator)})?"
        openers = {form: separator + alphabet.expression(form.opener) for form in syntax.forms}
        self.forms = {MarkupPattern(f.opener, regex.compile(o)): f for f, o in openers.items()}
        self.separator = regex.compile(separator)
        self.nested: NestedTags | None = None
        if syntax.item_key:
            opener = regex.compile(openers[syntax.forms[0]])
            self.nested = NestedTags(syntax.forms[0], syntax.item_key, opener, alphabet)
        later = [alphabet.expression(syntax.separator + form.opener) for form in syntax.forms]
        atoms = alphabet.atoms.bare(calls.end)
        # Its first token is proof enough, and its last tag is all that a careless model writes.
        count = next((i + 1 for i, a in enumerate(atoms) if a in alphabet.atoms.tokens), len(atoms))
        ends = [
            " ".join(atoms[:count]),
            calls.next or "",
            *calls.other_ends,
            *filter(alphabet.atoms.is_tag, atoms[-1:]),
        ]
        followers = [*later, *(separator + alphabet.expression(end) for end in ends if end.strip())]
        self._followers = "|".join([*followers, rf"{alphabet.any_start(calls.end)}{GAP}\Z"])
        self._unclosed = rf"|(?={alphabet.expression(calls.end)}{GAP}\Z)" if atoms else ""
        self.closer = lru_cache(maxsize=256)(self._closer)
        for form in syntax.forms:
            self.closer(form)

    def _closer(self, form: ValueForm) -> "regex.Pattern[str]":
        """A value may hold its own closer, so one counts only before what may follow it."""
        padding = regex.escape(leading_space(form.closer))
        core = GAP.join(self.alphabet.pieces(form.closer)).replace("?P<key>", "?P<closed>")
        closer = f"(?:{padding})?{core}" if core else padding or r"(?!\s)"
        return regex.compile(f"{closer}(?={self._followers}){self._unclosed}")


class KeyedReader:
    def __init__(self, name: str, tools: Mapping[str, Json], patterns: KeyedPatterns) -> None:
        self.name: str | None = name
        self.is_done = False
        self._tools, schema = tools, tools.get(name, {})
        self._schema = self._wanted = ValueSchema([schema], schema)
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
            if not self.is_done:
                return "", text
            last_comma = self._patterns.separator.match(text)
            return "{}" if self._lead == "{" else "}", text[last_comma.end() if last_comma else 0 :]
        self._form = form = forms[found.pattern]
        self._key = found.match["key"]
        self._padding, self._value = trailing_space(form.opener), ""
        self._nesting = Nesting(f"\"'{_QUOTE}")
        self._wanted = self._schema.member(self._key)
        wanted = self._wanted.types()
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
            count, end = self._escaped_span(form, text, has_more or is_cut)
        elif form.closer or "string" in form.types:
            count, end = self._tagged_span(form, text, has_more or is_cut)
        else:
            count, end = self._literal_span(text, has_more or is_cut)
        if end is None and not (has_more or is_cut):  # the model left out the closer
            count = end = len(text)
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
        if patterns.nested:
            return patterns.nested.as_json(self._value, self._wanted)
        text = self._value.translate(patterns.alphabet.spelt)
        if form.is_escaped:
            text = json.loads(f'"{unescaped(text)}"').encode(errors="replace").decode()
        if self._allowed == {"string"} and "string" in form.types:
            return quoted(text)
        is_bare, quote = "string" in form.types, patterns.syntax.inner_quote
        return typed(text, self._wanted, may_be_bare=is_bare, inner_quote=quote)

    def _escaped_span(self, form: ValueForm, text: str, has_more: bool) -> tuple[int, int | None]:
        """As `_tagged_span`, but a quote after a backslash is never the closer's."""
        inside = regex.compile(rf"(?s)(?:[^\\{form.closer[0]}]|{_WHOLE_ESCAPE})*+")
        closer, position = self._patterns.closer(form), 0
        while True:
            position = next(inside.finditer(text, position)).end()
            found = closer.match(text, position, partial=has_more)
            if not text.startswith(form.closer[0], position) or _is_undecided(found, has_more):
                return position, None
            if found:
                return position, found.end()
            position += 1

    def _tagged_span(self, form: ValueForm, text: str, has_more: bool) -> tuple[int, int | None]:
        """How much of `text` is surely value, and where the closer ends if it has come."""
        closer, position = self._patterns.closer(form), 0
        while found := earliest(closer, text, position, has_more):
            if _is_undecided(found, has_more):
                return found.start(), None
            if self._is_real_closer(form, found, self._value + text[: found.start()]):
                return found.start(), found.end()
            position = found.start() + 1
        return len(text), None

    def _is_real_closer(self, form: ValueForm, found: "regex.Match[str]", value: str) -> bool:
        groups = found.groupdict()
        if groups.get("closed") not in (None, self._key):
            return False
        if nested := self._patterns.nested:
            opener, closer = nested.tags(self._key)
            return value.count(opener) <= value.count(closer)
        if len(form.closer.strip()) > 1:
            return True
        # A mere quote or line break proves little, so what follows must be a known key or tool.
        if groups.get("name") is not None:
            return groups["name"] in self._tools
        known = self._schema.keys()
        return groups["key"] is None or groups["key"] in known or not known

    def _literal_span(self, text: str, is_unfinished: bool) -> tuple[int, int | None]:
        if self._nesting.depth or text.lstrip()[:1] in ("[", "{", "("):
            if quote := self._patterns.inner_quote:
                starts = (n for n in range(len(quote) - 1, 0, -1) if text.endswith(quote[:n]))
                text = text.replace(quote, _QUOTE.ljust(len(quote)))
                text = text[: len(text) - next(starts, 0)] if is_unfinished else text
            self._nesting, count, reached = self._nesting.advance(text, until=(0,))
            return count, count if reached else None
        start = len(leading_space(text))
        count = start + len(next(iter(_SCALAR.findall(text, start)), ""))
        return (0, None) if count == len(text) and is_unfinished else (count, count)


def _is_undecided(found: "regex.Match[str] | None", has_more: bool) -> bool:
    """While more may come, a match must not lean on the end of the text."""
    if found is None or not has_more:
        return False
    return found.partial or found.re.match(found.string + "\0", found.start()) is None
