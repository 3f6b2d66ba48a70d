"""The body of a Responses request, and the call that it means."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from shoal.cluster.api.agents.body import AgentBody, members
from shoal.cluster.api.agents.history import HistoryBuilder
from shoal.cluster.api.call import Call
from shoal.cluster.api.limits import at_most, check_document
from shoal.cluster.api.openai.responses.items import InputItems, ToolsItem
from shoal.cluster.api.openai.responses.tools import (
    AnyToolChoice,
    ResponsesTool,
    ResponsesToolChoice,
    Toolbox,
)
from shoal.cluster.api.settings import Limits
from shoal.engine.chat.conversation import Chat
from shoal.engine.errors import InvalidRequest
from shoal.engine.parsing import Json, OpenModel, Tolerance

_STATELESS = "the server keeps no responses; send the whole history as input"
_NO_LOGPROBS = "use /v1/chat/completions for log-probabilities"


class TextFormat(OpenModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    body: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def shape(self) -> Json | None:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.body is None:
            raise InvalidRequest("text.format.schema: Field required")
        return {"json_schema": self.body, "lenient": not self.strict}


class TextConfig(OpenModel):
    format: TextFormat = Field(default_factory=TextFormat)


class ReasoningConfig(OpenModel):
    effort: Annotated[str, Field(max_length=32)] | None = None
    summary: str | None = None  # the reasoning itself is returned in its place


class ResponsesBody(AgentBody):
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "background": "the server keeps no responses; stream the reply",
        "prompt": "the server keeps no prompts; send instructions",
        "moderation": "no moderation model is served",
        "top_logprobs": _NO_LOGPROBS,
    }

    input: InputItems
    instructions: str | None = None
    tools: list[ResponsesTool] = Field([])
    tool_choice: AnyToolChoice = Field(default_factory=lambda: ResponsesToolChoice(type="auto"))
    parallel_tool_calls: bool | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    include: list[str] = Field([])

    # Bookkeeping and hints, which change no answer
    metadata: dict[str, str] | None = None
    store: bool | None = None
    user: str | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None
    stream_options: Json | None = None

    @field_validator("include")
    @classmethod
    def _without_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError(f"not supported; {_NO_LOGPROBS}")
        return include

    @classmethod
    def check_size(cls, fields: Json, limits: Limits) -> None:
        items = members([fields], "input")
        at_most(len(items), "items", "input", limits, "max_messages")
        parts = members(items, "content", "summary", "output") + members([fields], "include")
        at_most(len(parts), "parts", "input", limits, "max_option_items")
        tools = members([fields, *items], "tools")
        at_most(len(tools), "tools", "tools", limits, "max_tools")
        leaves = sum(len(members([tool], "tools")) or 1 for tool in tools)
        at_most(leaves, "tools", "tools", limits, "max_tools")
        allowed = members([fields.get("tool_choice")], "tools")
        at_most(len(allowed), "tools", "tool_choice", limits, "max_tools")
        check_document(tools, "tools", limits)  # a reply repeats even those that are not offered
        if isinstance(text := fields.get("text"), dict):
            check_document(text.get("format"), "text.format", limits)

    def toolbox(self, tolerance: Tolerance) -> Toolbox:
        added = [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]
        return Toolbox(self.tools, added, tolerance)

    def to_call(self, toolbox: Toolbox, limits: Limits, tolerance: Tolerance) -> Call:
        history = HistoryBuilder()
        if self.instructions:
            history.say("system", self.instructions)
        for item in self.input:
            item.add_to(history, tolerance)
        mode, tools, named = toolbox.choose(self.tool_choice)
        chat = Chat(
            history.messages(),
            tools,
            tool_choice=mode,
            named_tool=named,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            effort_is_hint=True,
            template_kwargs=self.chat_template_kwargs,
        )
        shape = self.text.format.shape()
        return self._call(
            chat, limits, max_new_tokens=self.max_output_tokens, structured_output=shape
        )
