"""Learns how a call's arguments are written, by seeing what surrounds each kind of value."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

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
from shoal.engine.chat.formats.probes import KEYS, NAMES, NUMBER, VALUE, Author
from shoal.engine.chat.schemas import type_of

Syntax = JsonArguments | Envelope | KeyedArguments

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
    def write(value: object) -> str:
        reply = author.write(calls=[(NAMES[0], {KEYS[0]: value, KEYS[1]: "Zqlast"})])
        return re.sub("|".join(KEYS), KEY, reply.rpartition(NAMES[0])[2])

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
    ordered = [msgspec.structs.replace(f, types=tuple(sorted(f.types))) for f in forms.values()]
    return KeyedArguments(
        tuple(with_both_quotes(ordered)), separator, quote[1] if quote else "", item_key
    )


def with_both_quotes(forms: list[ValueForm]) -> Iterator[ValueForm]:
    """A model that writes Python may quote either way, whichever its template does."""
    quotes = {form.closer for form in forms} & set("\"'")
    is_escaped = any(form.is_escaped for form in forms)
    for form in forms:
        if form.closer not in quotes:
            yield msgspec.structs.replace(form, is_escaped=False)
            continue
        yield msgspec.structs.replace(form, is_escaped=is_escaped)
        for other in sorted(set("\"'") - quotes):
            yield ValueForm(form.opener.removesuffix(form.closer) + other, other, ("string",), True)
