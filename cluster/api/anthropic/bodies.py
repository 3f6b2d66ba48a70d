"""The bodies of Messages requests, and the calls that they mean."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from shoal.cluster.api.agents.body import AgentBody, function_tool, members, no_built_in_tool
from shoal.cluster.api.anthropic.blocks import (
    BlockMessage,
    TextBlocks,
    ToolChangeBlock,
    ToolDefinition,
)
from shoal.cluster.api.anthropic.history import read_history
from shoal.cluster.api.call import Call
from shoal.cluster.api.limits import at_most, check_chat_size
from shoal.cluster.api.settings import Limits
from shoal.engine.chat.conversation import Chat, ToolMode
from shoal.engine.chat.wire import Tool
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import Count, Text
from shoal.engine.parsing import Json, OpenModel, Tolerance

_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class ToolUseChoice(OpenModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(OpenModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str = "summarized"


class OutputFormat(OpenModel):
    type: Literal["json_schema"]
    body: Json = Field(alias="schema")


class OutputConfig(OpenModel):
    effort: Annotated[str, Field(max_length=32)] | None = None
    format: OutputFormat | None = None


class CountTokensBody(AgentBody):
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        "thread": "the server keeps no conversations; send the whole history",
        "mcp_servers": "the server reaches nothing but the model",
        "container": "the server runs no code",
        "compaction": "ask the model for a summary in a message",
    }

    messages: list[BlockMessage] = Field(min_length=1, fail_fast=True)
    system: TextBlocks = Field([])
    tools: list[ToolDefinition] = Field([])
    tool_choice: ToolUseChoice = Field(default_factory=ToolUseChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of `output_config.format`

    # Bookkeeping and hints, which change no answer
    metadata: Json | None = None
    service_tier: str | None = None
    cache_control: Any = None

    @classmethod
    def check_size(cls, fields: Json, limits: Limits) -> None:
        check_chat_size(fields, limits)
        blocks = members(members([fields], "messages"), "content") + members([fields], "system")
        level, count = blocks, 0
        while level:
            count += len(level)
            at_most(count, "blocks", "messages", limits, "max_option_items")
            sources = [each.get("source") for each in level if isinstance(each, dict)]
            level = members(level + sources, "content")
        types = [block.get("type") for block in blocks if isinstance(block, dict)]
        at_most(types.count("tool_use"), "tool calls", "messages", limits, "max_messages")
        at_most(types.count("tool_result"), "tool results", "messages", limits, "max_messages")

    def to_chat(self, limits: Limits, tolerance: Tolerance) -> Chat:
        messages = read_history(self.system, self.messages, tolerance)
        last = messages[-1] if messages else None
        is_prefill = last is not None and last.role == "assistant" and not last.tool_calls
        if last and is_prefill and not (last.content or last.reasoning_content):
            messages, is_prefill = messages[:-1], False
        choice = self.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise InvalidRequest("tool_choice.name: Field required")
        return Chat(
            messages,
            self._offered_tools(limits, tolerance),
            tool_choice=_MODES[choice.type],
            named_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
            continue_final_message=is_prefill,
            reasoning_effort=self._effort(),
            effort_is_hint=True,
            template_kwargs=self.chat_template_kwargs,
        )

    def _effort(self) -> str | None:
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"

    def _offered_tools(self, limits: Limits, tolerance: Tolerance) -> list[Tool]:
        tools, choice = self._changed_tools(), self.tool_choice
        at_most(len(tools), "tools", "tools", limits, "max_tools")
        offered = [tool for tool in tools if tool.type == "custom"]
        for tool in tools:
            if tool.type == "custom":
                continue
            is_named = choice.type == "tool" and choice.name == tool.name
            if is_named or (choice.type != "none" and not offered):
                raise no_built_in_tool(tool.type)
            tolerance.note("built-in tool", tool.type)
        for tool in offered:
            if tool.name is None or tool.input_schema is None:
                raise InvalidRequest("tools: each needs a name and an input_schema")
        return [
            function_tool(
                name=t.name, description=t.description, parameters=t.input_schema, strict=t.strict
            )
            for t in offered
        ]

    def _changed_tools(self) -> list[ToolDefinition]:
        """`tools`, after the additions and removals in the history."""
        added: dict[str, ToolDefinition] = {}
        removed: set[str | None] = set()
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, ToolChangeBlock):
                (removed.add if block.type == "tool_removal" else removed.discard)(block.name)
                if block.tool.definition:
                    added[block.name] = block.tool.definition
        tools = [added.pop(tool.name or "", tool) for tool in self.tools] + [*added.values()]
        return [tool for tool in tools if tool.name not in removed]


class MessagesBody(CountTokensBody):
    max_tokens: Annotated[int, Field(ge=0)]
    stop_sequences: list[Text] | None = None

    def to_call(self, limits: Limits, tolerance: Tolerance) -> Call:
        shape, thinking = self.output_config.format or self.output_format, self.thinking
        thinks = thinking is not None and thinking.type != "disabled"
        return self._call(
            self.to_chat(limits, tolerance),
            limits,
            max_new_tokens=self.max_tokens,
            stop=self.stop_sequences or None,
            structured_output=shape and {"json_schema": shape.body},
            thinking_token_budget=thinking.budget_tokens if thinking and thinks else None,
        )
