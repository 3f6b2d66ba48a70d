"""Reads OpenAI's `tool_choice`, for HTTP and for the Python clients."""

from collections.abc import Collection
from typing import cast, get_args

from shoal.engine.chat.conversation import ToolMode
from shoal.engine.chat.wire import Tool
from shoal.engine.errors import InvalidRequest

MODES = get_args(ToolMode)


def read_tool_choice(choice: object, tools: list[Tool]) -> tuple[ToolMode, list[Tool], str | None]:
    """The mode, the tools that it leaves, and the name of the one that must be called."""
    named = None
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        listed = allowed.get("tools")
        names = list(map(_tool_name, listed)) if isinstance(listed, list) else []
        tools = only_allowed(tools, names)
        choice = allowed.get("mode", "auto")
    elif isinstance(name := _tool_name(choice), str):
        choice, named = "required", name
    if choice not in MODES:
        raise InvalidRequest(
            "tool_choice: Input should be 'auto', 'none', 'required' or "
            '{"type": "function", "function": {"name": NAME}}'
        )
    return cast(ToolMode, choice), tools, named


def only_allowed(tools: list[Tool], names: Collection[object]) -> list[Tool]:
    known = {tool.function.name for tool in tools}
    for name in names:
        if not (isinstance(name, str) and name in known):
            raise InvalidRequest(f"tool_choice: {name!a:.64} is not one of the tools")
    allowed = set(names)
    return [tool for tool in tools if tool.function.name in allowed]


def _tool_name(value: object) -> object:
    """OpenAI wraps a name twice."""
    function = value.get("function") if isinstance(value, dict) else None
    return function.get("name") if isinstance(function, dict) else None
