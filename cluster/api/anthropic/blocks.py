"""The messages, content blocks and tools of a Messages request."""

from typing import Annotated, Any, Literal

from pydantic import Field

from shoal.cluster.api.agents.body import (
    BY_TYPE,
    FIRST_FAULT,
    NAMES_OTHERS,
    ImageUrl,
    image_from,
    or_text,
)
from shoal.engine.chat.wire import ToolName
from shoal.engine.images.sources import GivenImage, has_content, joined_content
from shoal.engine.parsing import Json, OpenModel


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


class _Cacheable(OpenModel):
    cache_control: Any = None  # every prefix is cached anyway


class ToolDefinition(_Cacheable):
    """Any other `type` than "custom" is a tool that Anthropic runs, or defines."""

    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool = False  # it is offered at once, so that the prompt's start stays the same
    eager_input_streaming: bool = True


class TextBlock(_Cacheable):
    type: Literal["text"]
    text: str
    citations: Any = None


OnlyText = Annotated[TextBlock, BY_TYPE, NAMES_OTHERS]
TextBlocks = Annotated[list[OnlyText], FIRST_FAULT, or_text(OnlyText, _text_block)]


class InlineSource(OpenModel):
    type: Literal["base64"]
    image: Annotated[GivenImage, image_from(GivenImage.from_base64)] = Field(alias="data")
    media_type: str = ""  # the file's own first bytes decide


class UrlSource(OpenModel):
    type: Literal["url"]
    image: ImageUrl = Field(alias="url")


class ImageBlock(_Cacheable):
    type: Literal["image"]
    source: Annotated[InlineSource | UrlSource, BY_TYPE, NAMES_OTHERS]

    @property
    def text(self) -> str:
        return joined_content([self.source.image])


TextOrImage = Annotated[TextBlock | ImageBlock, BY_TYPE, NAMES_OTHERS]


class PlainSource(OpenModel):
    type: Literal["text"]
    data: str
    media_type: str = "text/plain"


class BlocksSource(OpenModel):
    type: Literal["content"]
    content: Annotated[list[TextOrImage], FIRST_FAULT, or_text(TextOrImage, _text_block)]


class DocumentBlock(_Cacheable):
    type: Literal["document"]
    source: Annotated[PlainSource | BlocksSource, BY_TYPE, NAMES_OTHERS]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        source = self.source
        body = [source.data] if source.type == "text" else [each.text for each in source.content]
        return joined_content(filter(has_content, [self.title, self.context, *body]))


class SearchResultBlock(_Cacheable):
    type: Literal["search_result"]
    source: str
    title: str
    content: TextBlocks

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, *(each.text for each in self.content)])


class ToolReferenceBlock(_Cacheable):
    """What a client's search for tools found."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
ResultPart = Annotated[Readable, BY_TYPE, NAMES_OTHERS]
ResultParts = Annotated[list[ResultPart], FIRST_FAULT, or_text(ResultPart, _text_block)]


class ToolResultBlock(_Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: ResultParts = Field([])
    is_error: bool = False

    @property
    def text(self) -> str:
        """Chat templates have no mark for a failure."""
        return joined_content((part.text for part in self.content), "Error: " * self.is_error)


class ToolUseBlock(_Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ThinkingBlock(_Cacheable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""
    data: str = ""  # of a redacted one


class ChangedTool(OpenModel):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: ToolDefinition | None = None


class ToolChangeBlock(_Cacheable):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    @property
    def name(self) -> str:
        return (self.tool.definition or self.tool).name or ""

    @property
    def text(self) -> str:
        state = "available" if self.type == "tool_addition" else "no longer available"
        return f"The tool {self.name} is {state}."


ContentBlock = Annotated[
    Readable | ToolResultBlock | ToolUseBlock | ThinkingBlock | ToolChangeBlock,
    BY_TYPE,
    NAMES_OTHERS,
]
ContentBlocks = Annotated[list[ContentBlock], FIRST_FAULT, or_text(ContentBlock, _text_block)]


class BlockMessage(_Cacheable):
    role: Literal["user", "assistant", "system"]
    content: ContentBlocks = Field([])
    clear_at: Literal["next_user_message", "never"] = "never"
