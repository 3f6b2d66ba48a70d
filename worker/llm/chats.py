"""Chats in this process: the same prompt and the same reading of the reply as a server's."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from shoal.engine.chat.conversation import Chat
from shoal.engine.chat.formats.choosing import ReasoningFormatName, ToolFormatName
from shoal.engine.chat.planning import plan_reply
from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.chat.template import ChatTemplate
from shoal.engine.chat.tool_choice import read_tool_choice
from shoal.engine.chat.wire import Message, Tool
from shoal.engine.images.markup import ImageMarkup
from shoal.engine.images.placed import PlacedImage
from shoal.engine.images.sources import IMAGE_KEYS, is_image_url
from shoal.engine.parsing import Json, WireModel, validated


class ChatSettings(WireModel):
    """The keywords of `LLM` that are a server's keys of the same names."""

    tool_format: ToolFormatName = "auto"
    reasoning_format: ReasoningFormatName = "auto"
    chat_template_kwargs: Json = Field({})


class ChatKeywords(WireModel):
    """The keywords of a call that are no options of decoding."""

    tools: list[Any] = Field([])
    tool_choice: Json | str = "auto"
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field({})


def take(kind: type[WireModel], values: dict[str, Any]) -> dict[str, Any]:
    taken = {name: values.pop(name) for name in kind.model_fields if name in values}
    return {k: list(v) if isinstance(v, tuple) else v for k, v in taken.items() if v is not None}


class ChatPrompt(NamedTuple):
    token_ids: list[int]
    reply_plan: ReplyPlan | None
    images: tuple[PlacedImage, ...]


class Chats:
    """`markup_for` gives the model's markup for images, in a tokenizer's tokens."""

    def __init__(
        self, settings: ChatSettings, markup_for: Callable[[Any], ImageMarkup | str]
    ) -> None:
        self._settings, self._markup_for = settings, markup_for
        self._lock = threading.Lock()
        self._made: tuple[object, ChatTemplate] | None = None

    def prompt(
        self,
        tokenizer: Any,
        end_ids: Collection[int],
        messages: Sequence[Mapping[str, Any]],
        keywords: Json,
    ) -> ChatPrompt:
        chat = _chat(messages, validated(ChatKeywords, keywords))
        template = self._template(tokenizer, end_ids)
        prompt_ids = template.encode(chat)
        plan = plan_reply(chat, prompt_ids, template)
        return ChatPrompt(prompt_ids, plan, template.place_images(chat, prompt_ids))

    def _template(self, tokenizer: Any, end_ids: Collection[int]) -> ChatTemplate:
        settings, source = self._settings, (id(tokenizer), str(tokenizer.chat_template))
        with self._lock:
            if self._made is None or self._made[0] != source:  # a script may change either
                self._made = (
                    source,
                    ChatTemplate(
                        tokenizer,
                        end_ids,
                        tool_format=settings.tool_format,
                        reasoning_format=settings.reasoning_format,
                        variables=settings.chat_template_kwargs,
                        images=self._markup_for(tokenizer),
                    ),
                )
            return self._made[1]


def _chat(messages: Sequence[Mapping[str, Any]], keywords: ChatKeywords) -> Chat:
    offered = [
        validated(Tool, _described(tool), f"tools.{i}") for i, tool in enumerate(keywords.tools)
    ]
    mode, tools, named = read_tool_choice(keywords.tool_choice, offered)
    known = [{k: v for k, v in each.items() if k in Message.model_fields} for each in messages]
    for message in known:
        if isinstance(parts := message.get("content"), list):
            message["content"] = [_with_paths(part) for part in parts]
    return Chat(
        [validated(Message, each, f"messages.{i}") for i, each in enumerate(known)],
        tools,
        tool_choice=mode,
        named_tool=named,
        parallel_tool_calls=keywords.parallel_tool_calls,
        add_generation_prompt=keywords.add_generation_prompt,
        continue_final_message=keywords.continue_final_message,
        reasoning_effort=keywords.reasoning_effort,
        template_kwargs=keywords.chat_template_kwargs,
        other_fields=[_for_the_template(each) for each in messages],
    )


def _with_paths(part: object) -> object:
    """In a part of transformers' own kind, a string that is no URL names a file."""
    if not isinstance(part, dict) or part.get("type") != "image":
        return part
    given = {key: part.get(key) for key in IMAGE_KEYS["image"]}
    return part | {
        k: Path(v) for k, v in given.items() if isinstance(v, str) and not is_image_url(v)
    }


def _described(tool: object) -> object:
    """As in transformers, a function with type hints and a docstring is a tool."""
    if not callable(tool):
        return tool
    from transformers.utils.chat_template_utils import get_json_schema

    described = get_json_schema(tool)
    described["function"].pop("return", None)
    return described


def _for_the_template(message: Mapping[str, Any]) -> Json:
    """A script may know of fields that its model's template reads."""
    return {key: value for key, value in message.items() if key not in Message.model_fields}
