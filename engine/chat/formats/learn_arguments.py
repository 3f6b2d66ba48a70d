"""Learns how a call's arguments are written, by seeing what surrounds each kind of value."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from shoal.engine.chat.formats.atoms import Atoms, leading_space
from shoal.engine.chat.formats.description import (
    ARGUMENTS,
    KEY,
    NAME,
    Envelope,
    JsonArguments,
    KeyedArguments,
    ValueForm,
)
from shoal.engine.chat.formats.known import PYTHON_KEYWORDS
from shoal.engine.chat.formats.probes import KEYS, NAMES, NUMBER, VALUE, Author
from shoal.engine.chat.schemas import type_of

Syntax = JsonArguments | Envelope | KeyedArguments

_QUOTES = ('"', "'")
PLAIN = {KEYS[0]: VALUE}
_AWKWARD = "Zqfrom\n\"<&\\'Zqto"
# A value of each kind, and how to find it in a reply.
_VALUES = (
    (VALUE, VALUE),
    (_AWKWARD, "Zqfrom.*Zqto"),
    (NUMBER, str(NUMBER)),
    (True, r"(?i)\btrue\b(?!.*\btrue\b)"),
    (None, r"(?i)\b(?:null|none)\b(?!.*\b(?:null|none)\b)"),
    ([NUMBER], rf"\[\s*{NUMBER}\s*\]"),
    ({"zq_inner": NUMBER}, rf"\{{[^{{}}]*{NUMBER}\s*\}}"),
)


def learn_syntax(author: Author, atoms: Atoms) -> Syntax | None:
    reply = author.write(calls=[(NAMES[0], PLAIN)])
    for text, fields in _objects_in(reply):
        name_key = next((key for key, value in fields.items() if value == NAMES[0]), None)
        arguments_key = next((key for key, value in fields.items() if _is_plain(value)), None)
        if name_key and arguments_key and NAMES[0] not in reply.replace(text, ""):
            shape = {key: ARGUMENTS if key == arguments_key else v for key, v in fields.items()}
            separators = (", ", ": ") if '": ' in text else (",", ":")
            markup = json.dumps(shape | {name_key: NAME}, ensure_ascii=False, separators=separators)
            return Envelope(markup.replace(f'"{ARGUMENTS}"', ARGUMENTS), name_key, arguments_key)
        if fields == PLAIN:
            return JsonArguments()
    return _learn_keyed(author, atoms)


def with_arguments_hidden(reply: str, syntax: Syntax) -> str:
    """A reply whose calls have `PLAIN` arguments, with a hole for all that `syntax` reads."""
    if isinstance(syntax, KeyedArguments):
        form = syntax.forms[0]
        return reply.replace((form.opener + VALUE + form.closer).replace(KEY, KEYS[0]), ARGUMENTS)
    for text, fields in list(_objects_in(reply)):
        if syntax.arguments_key in fields if isinstance(syntax, Envelope) else fields == PLAIN:
            reply = reply.replace(text, ARGUMENTS)
    return reply


def _objects_in(reply: str) -> Iterator[tuple[str, dict[str, object]]]:
    """Each JSON object, outer ones first, and its text."""
    for brace in re.finditer(r"\{", reply):
        with suppress(ValueError):
            fields, end = json.JSONDecoder().raw_decode(reply, brace.start())
            yield reply[brace.start() : end], fields


def _is_plain(value: object) -> bool:
    return value in (PLAIN, json.dumps(PLAIN), json.dumps(PLAIN, separators=(",", ":")))


def _learn_keyed(author: Author, atoms: Atoms) -> KeyedArguments | None:
    """A call with two arguments shows the layout, and then each kind of value its own form.

    In `f(a="x", b="y")`, the head is `(`, the middle `="`, the closer `"` and the separator `, `.
    """

    def write(value: object) -> str:
        reply = author.write(calls=[(NAMES[0], {KEYS[0]: value, KEYS[1]: "Zqlast"})])
        after_name = reply[reply.rfind(NAMES[0], 0, reply.find(KEYS[0])) + len(NAMES[0]) :]
        return re.sub("|".join(KEYS), KEY, after_name)

    layout = re.fullmatch(f"(.*?){KEY}(.*?){VALUE}(.*){KEY}\\2Zqlast(.*)", write(VALUE), re.DOTALL)
    if layout is None:
        return None
    head, middle, between, tail = layout.groups()
    closer = atoms.shared_start(between, tail)
    if KEY in closer:  # what follows the closing tag belongs to the next one
        closer = closer[: closer.find(">", closer.index(KEY)) + 1] or closer
    elif not closer and not atoms.bare(between):
        closer = leading_space(between)
    before_key = atoms.shared_end(between[len(closer) :], head)
    before_key = before_key if head.endswith(before_key) else before_key.lstrip()
    separator = between[len(closer) :].removesuffix(before_key)
    start = len(head) - len(before_key)
    last = f"{separator}{before_key}{KEY}{middle}Zqlast"

    def argument(value: object) -> str:
        return write(value)[start:].rpartition(last)[0]

    forms: dict[tuple[str, str], ValueForm] = {}
    item_key = ""
    for value, sought in _VALUES:
        text = argument(value)
        if found := re.search(sought, text, re.DOTALL):
            ends = text[: found.start()], text[found.end() :]
        else:
            ends = next(reversed(forms), ("", ""))
            item = re.search(rf"(\w+)\W*{NUMBER}", text) if isinstance(value, list) else None
            item_key = item[1] if item else item_key
        form = forms.get(ends) or ValueForm(*ends, types=())
        is_escaped = form.is_escaped or bool(found and value == _AWKWARD and "\\\\" in found[0])
        forms[ends] = ValueForm(*ends, tuple({*form.types, type_of(value)}), is_escaped)
    quote = re.search(rf"\{{\s*zq_inner\s*:\s*(\S+?){VALUE}", argument({"zq_inner": VALUE}))
    ordered = [replace(form, types=tuple(sorted(form.types))) for form in forms.values()]
    if head.endswith("(") and middle.startswith("="):
        return KeyedArguments(_as_python(ordered), separator)
    ordered = [replace(f, is_escaped=f.is_escaped and f.closer[:1] in _QUOTES) for f in ordered]
    if quote:  # a model may slip into JSON's quotes
        ordered.append(
            ValueForm(ordered[0].opener.removesuffix(quote[1]) + '"', '"', ("string",), True)
        )
    return KeyedArguments(tuple(ordered), separator, quote[1] if quote else "", item_key)


def _as_python(learnt: list[ValueForm]) -> tuple[ValueForm, ...]:
    """Models write these calls as Python, however carelessly their templates do.

    A template that tells strings from other values, yet escapes nothing, is taken at its word.
    """
    is_escaped = len(learnt) == 1 or any(form.is_escaped for form in learnt)
    own = [replace(form, is_escaped=is_escaped and form.closer in _QUOTES) for form in learnt]
    openers = {form.opener for form in own}
    return (*own, *(form for form in PYTHON_KEYWORDS.forms if form.opener not in openers))
