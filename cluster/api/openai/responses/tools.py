"""The tools of a Responses request. The model sees each one as a plain function."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Literal, cast

from pydantic import BeforeValidator, Field

from shoal.cluster.api.agents.body import function_tool, no_built_in_tool
from shoal.cluster.api.openai.responses.free_text import INPUT
from shoal.engine.chat.conversation import ToolMode
from shoal.engine.chat.tool_choice import MODES, only_allowed
from shoal.engine.chat.wire import Tool, ToolName
from shoal.engine.errors import InvalidRequest
from shoal.engine.parsing import Json, OpenModel, Tolerance

SEARCH = "tool_search"
# These reach the caller's own files or servers, so an answer without them would mislead.
_ESSENTIAL = ("file_search", "mcp", "code_interpreter")
_PLAIN_NAMESPACE = "functions"  # where OpenAI puts the tools that have none


class InputFormat(OpenModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class LeafTool(OpenModel):
    """Of the type "function" or "custom", a search that the client runs, or else a hosted tool."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    execution: str | None = None
    defer_loading: bool | None = None  # it is offered at once, so that the prompt's start is stable

    @property
    def is_hosted(self) -> bool:
        is_own_search = (self.type, self.execution) == (SEARCH, "client")
        return self.type not in ("function", "custom", "namespace") and not is_own_search


class ResponsesTool(LeafTool):
    tools: list[LeafTool] | None = None  # of a namespace


class ChosenTool(OpenModel):
    type: str
    name: str | None = None
    namespace: str | None = None


class ResponsesToolChoice(ChosenTool):
    """One tool, or with the type "allowed_tools" several."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field(default=[])


def _mode_as_object(value: object) -> object:
    if isinstance(value, str) and value not in MODES:
        raise ValueError("Input should be 'auto', 'none', 'required' or an object")
    return {"type": value} if isinstance(value, str) else value


AnyToolChoice = Annotated[
    ResponsesToolChoice,
    BeforeValidator(_mode_as_object, json_schema_input_type=ToolMode | ResponsesToolChoice),
]


@dataclass(frozen=True, slots=True)
class ToolIdentity:
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str | None = None


def flat_name(name: str, namespace: str | None) -> str:
    if not namespace or namespace == _PLAIN_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class Toolbox:
    def __init__(
        self, tools: list[ResponsesTool], added: list[ResponsesTool], tolerance: Tolerance
    ) -> None:
        """One that the history `added` replaces an earlier tool of its name."""
        self._tolerance = tolerance
        self._functions: dict[str, Tool] = {}
        self._identities: dict[str, ToolIdentity] = {}
        self._hosted: list[str] = []
        for tool in tools:
            self._add(tool, may_replace=False)
        for tool in added:
            self._add(tool, may_replace=True)
        # An agent's instructions name a tool without its namespace, and so models do too.
        counts = Counter(each.name for each in self._identities.values())
        self._by_own_name = {t.name: t for t in self._identities.values() if counts[t.name] == 1}

    def identify(self, called: str) -> ToolIdentity:
        known = self._identities.get(called) or self._by_own_name.get(called)
        return known or ToolIdentity("function", called)

    def choose(self, choice: ResponsesToolChoice) -> tuple[ToolMode, list[Tool], str | None]:
        """The mode, the tools that it leaves, and the name of the one that must be called."""
        tools, hosted = list(self._functions.values()), self._hosted
        mode: ToolMode
        if choice.type == "allowed_tools":
            mode, hosted = choice.mode, [t.type for t in choice.tools if not self._is_own(t)]
            names = {self._chosen_name(each) for each in choice.tools if self._is_own(each)}
            tools = only_allowed(tools, names)
        elif choice.type in MODES:
            mode = cast(ToolMode, choice.type)
        elif self._is_own(choice):
            return "required", tools, self._chosen_name(choice)
        else:
            mode, tools, hosted = "required", [], [choice.type]
        for kind in hosted:
            if mode != "none" and (kind in _ESSENTIAL or not tools):
                raise no_built_in_tool(kind)
        return mode, tools, None

    def _is_own(self, chosen: ChosenTool) -> bool:
        return chosen.type in ("function", "custom") or self.identify(SEARCH).type == chosen.type

    def _chosen_name(self, chosen: ChosenTool) -> str:
        if chosen.name is None and chosen.type != SEARCH:
            raise InvalidRequest("tool_choice.name: Field required")
        tool = self.identify(flat_name(chosen.name or SEARCH, chosen.namespace))
        return flat_name(tool.name, tool.namespace)

    def _add(self, tool: ResponsesTool, *, may_replace: bool) -> None:
        is_group = tool.type == "namespace"
        namespace = _name_of(tool) if is_group else None
        preface = tool.description if is_group else None
        for leaf in (tool.tools or []) if is_group else [tool]:
            if leaf.type == "namespace":
                raise InvalidRequest("tools: a namespace may not hold another")
            if leaf.is_hosted:
                self._hosted.append(leaf.type)
                self._tolerance.note("built-in tool", leaf.type)
                continue
            identity = ToolIdentity(leaf.type, _name_of(leaf), namespace)
            name = flat_name(identity.name, namespace)
            if name in self._functions and not may_replace:
                raise InvalidRequest(f"tools: two are named {name[:64]!a}")
            self._identities[name] = identity
            self._functions[name] = _as_function(leaf, name, preface)
            preface = None  # the namespace is described once, with its first tool


def _name_of(tool: LeafTool) -> str:
    if tool.name is None and tool.type != SEARCH:
        raise InvalidRequest(f"tools: a {tool.type} tool needs a name beside its type")
    return tool.name or SEARCH


def _as_function(tool: LeafTool, name: str, preface: str | None) -> Tool:
    description = "\n\n".join(filter(None, [preface, tool.description])) or None
    parameters, strict = tool.parameters, tool.strict
    if tool.type == "custom":
        text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
        grammar = tool.format if tool.format and tool.format.type == "grammar" else None
        if grammar and grammar.syntax == "regex":
            text["pattern"], strict = f"^(?:{grammar.definition})$", True
        elif grammar:
            text["description"] += f" It follows this Lark grammar:\n{grammar.definition}"
        parameters = {
            "type": "object",
            "properties": {INPUT: text},
            "required": [INPUT],
            "additionalProperties": False,
        }
    return function_tool(name=name, description=description, parameters=parameters, strict=strict)
