"""The llguidance grammar that makes a model call a tool, with valid arguments."""

import json
from collections.abc import Mapping, Sequence

from shoal.cluster.api.chat.tools.formats import ToolFormat
from shoal.engine.chat.wire import Function
from shoal.engine.options.model import ANY_ESCAPE
from shoal.engine.parsing import Json
from shoal.engine.text import lark

# One way to space the JSON, so that a model cannot lose itself in whitespace.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


def tool_call_grammar(
    form: ToolFormat,
    functions: Sequence[Function],
    *,
    parallel: bool,
    added_ids: Mapping[str, int],
    or_else: Json | None = None,
) -> str:
    """Lark for calls of `functions` or, if there is a schema `or_else`, a document of it."""

    def marker(text: str) -> str:
        # llguidance never lets a string match an added token, and that token is what models learn.
        return f"<[{added_ids[text]}]>" if text in added_ids else lark.literal(text)

    call = f"({' | '.join(f'tool_{i}' for i in range(len(functions)))})"
    if form.opener:
        call = f'{marker(form.opener)} "\\n" {call} "\\n" {marker(form.closer)}'
    start = f"call ({lark.literal(form.separator)} call)*" if parallel else "call"
    rules = [f"start: {start}" if or_else is None else f"start: {start} | answer", f"call: {call}"]
    if or_else is not None:
        rules.append(f"answer: {_json_rule(or_else, strict=True)}")
    for i, function in enumerate(functions):
        rules.append(f'tool_{i}: {lark.literal(form.head(function.name))} arguments_{i} "}}"')
        rules.append(f"arguments_{i}: {_json_rule(_arguments(function), strict=function.strict)}")
    return "\n".join(rules) + "\n"


def _arguments(function: Function) -> Json:
    """An object, with no made-up keys unless the schema asks for them."""
    schema: Json = {"type": "object"} | (function.parameters or {"properties": {}})
    named, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(named, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in named for name in required)
        and not _COMBINING & schema.keys()
    ):
        return {"additionalProperties": False} | schema
    return schema


def _json_rule(schema: Json, *, strict: bool) -> str:
    settings = _SPACING | {"lenient": not strict, "coerce_one_of": not strict, ANY_ESCAPE: True}
    return f"%json {json.dumps(schema | {'x-guidance': settings})}"
