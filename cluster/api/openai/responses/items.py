"""The input items of a Responses request. Each adds itself to the chat."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from shoal.cluster.api.agents.body import BY_TYPE, FIRST_FAULT, NAMES_OTHERS, ImageUrl, or_text
from shoal.cluster.api.agents.history import HistoryBuilder
from shoal.cluster.api.agents.packing import unpack_reasoning
from shoal.cluster.api.openai.responses.free_text import INPUT
from shoal.cluster.api.openai.responses.tools import SEARCH, ResponsesTool, flat_name
from shoal.engine.images.sources import joined_content
from shoal.engine.parsing import Json, OpenModel, Tolerance


def _text_part(text: str) -> Json:
    return {"type": "input_text", "text": text}


class TextPart(OpenModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str
    # Clients send these back when they repeat a reply as history.
    annotations: Any = None
    logprobs: Any = None


class RefusalPart(OpenModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(OpenModel):
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {"file_id": "no files are stored; use image_url"}

    type: Literal["input_image"]
    image_url: ImageUrl
    detail: str = "auto"  # only a hint

    @property
    def text(self) -> str:
        return joined_content([self.image_url])


Part = Annotated[TextPart | RefusalPart | ImagePart, BY_TYPE, NAMES_OTHERS]
OnlyTextPart = Annotated[TextPart | RefusalPart, BY_TYPE, NAMES_OTHERS]
Parts = Annotated[list[Part], FIRST_FAULT, or_text(Part, _text_part)]
TextParts = Annotated[list[OnlyTextPart], FIRST_FAULT, or_text(OnlyTextPart, _text_part)]


def _joined(parts: Sequence[Part]) -> str:
    return joined_content(part.text for part in parts)


class _Item(OpenModel):
    id: str | None = None
    status: str | None = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def add_to(self, history: HistoryBuilder, tolerance: Tolerance) -> None:
        history.say(self.role, _joined(self.content))


class PayloadPart(OpenModel):
    """An argument of the sender's call. Only OpenAI's models encrypt one, so here it is text."""

    type: Literal["encrypted_content"]
    text: str = Field(alias="encrypted_content")


class AgentMessageItem(_Item):
    """From one of Codex's agents to another. Its text names both."""

    type: Literal["agent_message"]
    content: list[Annotated[TextPart | PayloadPart, BY_TYPE, NAMES_OTHERS]]

    def add_to(self, history: HistoryBuilder, tolerance: Tolerance) -> None:
        history.say("user", "".join(part.text for part in self.content))


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: TextParts = Field([])
    summary: TextParts = Field([])
    encrypted_content: str = ""

    def add_to(self, history: HistoryBuilder, tolerance: Tolerance) -> None:
        text = _joined(self.content) or unpack_reasoning(self.encrypted_content)
        if text is None and self.encrypted_content:
            tolerance.note("reasoning that another server encrypted in", "encrypted_content")
        if text := text or _joined(self.summary):
            history.think(text)


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str | Json = "{}"

    def add_to(self, history: HistoryBuilder, tolerance: Tolerance) -> None:
        history.call(self.call_id, flat_name(self.name, self.namespace), self.arguments)


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    def add_to(self, history: HistoryBuilder, tolerance: Tolerance) -> None:
        history.call(self.call_id, flat_name(self.name, self.namespace), {INPUT: self.input})


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts

    def add_to(self, history: HistoryBuilder, tolerance: Tolerance) -> None:
        history.result(self.call_id, _joined(self.output))


class SearchCallItem(_Item):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: str | Json = "{}"
    execution: str | None = None

    def add_to(self, history: HistoryBuilder, tolerance: Tolerance) -> None:
        history.call(self.call_id, SEARCH, self.arguments)


class ToolsItem(_Item):
    """Its tools join the request's, since a template lists them all in one place."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: list[ResponsesTool]
    call_id: str = ""
    role: str | None = None
    execution: str | None = None

    def add_to(self, history: HistoryBuilder, tolerance: Tolerance) -> None:
        if self.type == "tool_search_output":
            names = [
                flat_name(leaf.name or leaf.type, tool.name if tool.tools else None)
                for tool in self.tools
                for leaf in tool.tools or [tool]
            ]
            history.result(self.call_id, f"Tools found: {', '.join(names) or 'none'}")


def _typed(item: object) -> object:
    """A message, and a reference to a stored item, may leave their types out."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}


InputItem = Annotated[
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | SearchCallItem
    | ToolsItem,
    BY_TYPE,
    NAMES_OTHERS,
    BeforeValidator(_typed),
]
InputItems = Annotated[
    list[InputItem], FIRST_FAULT, or_text(InputItem, lambda text: {"role": "user", "content": text})
]
