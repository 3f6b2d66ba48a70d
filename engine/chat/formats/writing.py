"""Writes calls as the model would, for a template that cannot."""

import json
from collections.abc import Sequence

from shoal.engine.chat.formats.description import (
    ARGUMENTS,
    ID,
    INDEX,
    KEY,
    NAME,
    CallFormat,
    Envelope,
    KeyedArguments,
)
from shoal.engine.chat.schemas import type_of


def write_calls(form: CallFormat, calls: Sequence[tuple[str, object]]) -> str:
    """Each call is a name and its arguments: an object or, if they were cut short, text."""
    written, end, syntax = "", "", form.arguments
    for index, (name, arguments) in enumerate(calls):
        between = f"{end}\n{form.firsts[0]}" if form.next is None else form.next
        end = form.end.replace(NAME, name)
        markup = (between if index else form.firsts[0]) + (
            syntax.shape if isinstance(syntax, Envelope) else ARGUMENTS
        )
        markup = markup.replace(INDEX, str(index)).replace(ID, f"call{index:05}")
        before, _, after = (
            part.replace(NAME, _json(name)[1:-1]) for part in markup.partition(ARGUMENTS)
        )
        if isinstance(syntax, KeyedArguments) and isinstance(arguments, dict):
            arguments = syntax.separator.join(_keyed(syntax, *pair) for pair in arguments.items())
        written += before + (arguments if isinstance(arguments, str) else _json(arguments)) + after
    return (written + end).strip()


def _keyed(syntax: KeyedArguments, key: str, value: object) -> str:
    form = next((form for form in syntax.forms if type_of(value) in form.types), syntax.forms[0])
    text = value if isinstance(value, str) else _json(value)
    if form.is_escaped:
        text = _json(text)[1:-1].replace("'", "\\'" if form.closer == "'" else "'")
    return form.opener.replace(KEY, key) + text + form.closer.replace(KEY, key)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
