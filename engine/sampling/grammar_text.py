"""The text of the grammar that a request asks for, by its structured output and its tools."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from llguidance import LLMatcher, grammar_from
from msgspec.structs import replace

from shoal.engine.chat.grammar.calls import HeldTool
from shoal.engine.chat.grammar.reply import DOCUMENT, reply_grammar
from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import ANY_ESCAPE, StructuredOutput
from shoal.engine.parsing import Json
from shoal.engine.sampling.grammar_mask import unusable
from shoal.engine.sampling.grammar_trial import fault_in
from shoal.engine.sampling.lenience import Lenience
from shoal.engine.text import lark

# Unbounded, whitespace lets a model stall until the length limit.
MAX_WHITESPACE = 16
_WHITESPACE = rf"[\x20\x0A\x0D\x09]{{1,{MAX_WHITESPACE}}}"
_SCHEMA_IN_LARK = re.compile(r"(?<=[\s:(|])%json\s*\{(\s*\})?")
_LENIENT = {"lenient": True, "coerce_one_of": True}


def grammar_text(shape: StructuredOutput | None, plan: ReplyPlan | None) -> str:
    """It has passed its trial. Otherwise the error names the schema or the tool at fault."""
    lenience = Lenience()
    if shape and shape.lenient and (given := shape.schema_if_json):
        schema = lenience.most_of(given, lambda each: _fault(partial(_json, each, True)))
        shape = shape.model_copy(update={"json_schema": schema})
    if shape and (fault := _fault(partial(_document, shape))):
        raise unusable(fault)
    if plan is None:
        assert shape is not None
        return _document(shape)
    tools = [HeldTool(tool.name, json.loads(tool.parameters), tool.strict) for tool in plan.tools]
    if _fault(partial(_reply, plan, tools, shape)):
        tools = [_usable(tool, plan, lenience) for tool in tools]
        if fault := _fault(partial(_reply, plan, tools, shape)):
            raise InvalidRequest(f"tools: they cannot be enforced: {_short(fault)}")
    return _reply(plan, tools, shape)


def _usable(tool: HeldTool, plan: ReplyPlan, lenience: Lenience) -> HeldTool:
    forced = replace(plan, phase="answer", must_call=True)

    def fault_of(schema: Json) -> str | None:
        return _fault(partial(_reply, forced, [tool._replace(schema=schema)], None))

    if not tool.strict:
        return tool._replace(schema=lenience.most_of(tool.schema, fault_of))
    if lenience.has_time and (fault := fault_of(tool.schema)):
        raise InvalidRequest(
            f"tools: {tool.name!r} is strict, but its schema cannot be enforced: {_short(fault)}"
        )
    return tool


def _fault(write: Callable[[], str]) -> str | None:
    try:
        return fault_in(write())
    except (ValueError, RecursionError) as error:
        return str(error) or type(error).__name__


def _short(fault: str) -> str:
    return repr(" ".join(fault.split())[:300])


def _reply(plan: ReplyPlan, tools: list[HeldTool], shape: StructuredOutput | None) -> str:
    if shape is None or plan.must_call:
        return reply_grammar(plan, tools, None)
    reply = reply_grammar(plan, tools, shape)
    text = _document(shape)
    first, *others = (
        json.loads(text)["grammars"] if text.startswith("{") else [{"lark_grammar": text}]
    )
    return json.dumps({"grammars": [{"lark_grammar": reply}, first | {"name": DOCUMENT}, *others]})


def _document(shape: StructuredOutput) -> str:
    if shape.regex is not None:
        return grammar_from("regex", shape.regex)
    if shape.choice is not None:
        # As one terminal, they cost the parser one item however many they are.
        return f"start: CHOICE\nCHOICE: {' | '.join(map(lark.literal, shape.choice))}"
    if shape.grammar is not None:
        return grammar_from("grammar", _SCHEMA_IN_LARK.sub(_with_any_escape, shape.grammar))
    return _json(shape.schema_if_json or {}, shape.lenient)


def _json(schema: Json, is_lenient: bool) -> str:
    settings = {"whitespace_pattern": _WHITESPACE, ANY_ESCAPE: True} | (
        _LENIENT if is_lenient else {}
    )
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=cast(Any, settings))


def _with_any_escape(opening: re.Match[str]) -> str:
    """A schema that has its own `x-guidance` keeps it, as the later of two keys wins."""
    return f'%json {{"x-guidance": {{"{ANY_ESCAPE}": true}}{opening[1] or ","}'
