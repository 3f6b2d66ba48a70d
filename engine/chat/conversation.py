"""A conversation, and what its caller wants of the next turn."""

from dataclasses import dataclass, field
from typing import Literal

from shoal.engine.chat.wire import Message, Tool
from shoal.engine.images.sources import GivenImage, images_in
from shoal.engine.parsing import Json

ToolMode = Literal["auto", "none", "required"]


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolMode = "auto"
    named_tool: str | None = None  # narrows "required" to one call of this tool
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None  # "none" switches thinking off
    effort_is_hint: bool = False  # then a model with no such setting passes over it
    template_kwargs: Json = field(default_factory=dict)
    other_fields: list[Json] = field(default_factory=list)  # of each message, from Python callers

    @property
    def opens_turn(self) -> bool:
        return self.add_generation_prompt is not False and not self.continue_final_message

    @property
    def images(self) -> list[GivenImage]:
        return [image for message in self.messages for image in images_in(message.content)]
