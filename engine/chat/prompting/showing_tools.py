"""Ways to put the tools in a prompt. Most templates take them as they are."""

import json
from collections.abc import Callable
from functools import partial

from shoal.engine.chat.formats.description import CallFormat
from shoal.engine.chat.formats.writing import write_calls
from shoal.engine.chat.prompting.rewrites import INSTRUCTING
from shoal.engine.parsing import Json
from shoal.engine.text.chat_prompt import ChatInput

ShowTools = Callable[[ChatInput], ChatInput]

_NO_PARAMETERS = {"type": "object", "properties": {}}


def ways_to_show(form: CallFormat) -> list[ShowTools]:
    """Best first. The last works with any template."""
    return [_as_given, _filled_in, _in_system_field, partial(_as_text, form=form)]


def _as_given(given: ChatInput) -> ChatInput:
    return given


def _filled_in(given: ChatInput) -> ChatInput:
    """With the optional fields that templates take for granted."""

    def filled(function: Json) -> Json:
        parameters = _NO_PARAMETERS | (function.get("parameters") or {})
        if isinstance(named := parameters["properties"], dict):
            parameters["properties"] = {
                key: schema | {"description": schema.get("description", "")}
                for key, value in named.items()
                for schema in [value if isinstance(value, dict) else {}]
            }
        return function | {
            "description": function.get("description") or "",
            "parameters": parameters,
        }

    tools = [{"type": "function", "function": filled(tool["function"])} for tool in given.tools]
    return given._replace(tools=tools)


def _in_system_field(given: ChatInput) -> ChatInput:
    """As Phi-4-mini's template wants them."""
    system, rest = _system_and_rest(given.messages)
    listed = json.dumps([tool["function"] for tool in given.tools], ensure_ascii=False)
    return ChatInput([system | {"role": "system", "tools": listed}, *rest], [], given.variables)


def _as_text(given: ChatInput, form: CallFormat) -> ChatInput:
    system, rest = _system_and_rest(given.messages)
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in given.tools)
    example = write_calls(form, [("TOOL", {"ARGUMENT": "VALUE"})])
    guide = (
        f"You can call these tools:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"
    )
    content = "\n\n".join(filter(None, [system["content"], guide]))
    return ChatInput([system | {"content": content}, *rest], [], given.variables)


def _system_and_rest(messages: list[Json]) -> tuple[Json, list[Json]]:
    if messages and messages[0]["role"] in INSTRUCTING:
        return messages[0], messages[1:]
    return {"role": "system", "content": ""}, messages
