"""A model's chat template: it turns a conversation into a prompt, and knows the replies' format."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import jinja2

from shoal.engine.chat.conversation import Chat
from shoal.engine.chat.formats.choosing import (
    ChosenFormat,
    FormatChooser,
    ReasoningFormatName,
    ToolFormatName,
)
from shoal.engine.chat.formats.description import ReplyFormat
from shoal.engine.chat.prompting import image_marks
from shoal.engine.chat.prompting.continuing import continued_prompt
from shoal.engine.chat.prompting.fitting import Fitting, Fittings
from shoal.engine.chat.prompting.renderer import QUESTION, Renderer, TemplateAuthor
from shoal.engine.chat.wire import Message, PastToolCall
from shoal.engine.errors import InvalidRequest, SetupError
from shoal.engine.images.markup import ImageMarkup, layouts_of, place_images
from shoal.engine.images.placed import PlacedImage
from shoal.engine.parsing import Json, json_object
from shoal.engine.text.chat_prompt import ROLES, ChatEncoder, ChatInput, Fit, template_source

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class ChatTemplate:
    """Making one probes the template. `end_ids` are the tokens that end a reply.

    `images` is the model's markup for them, or else why it takes none.
    """

    def __init__(
        self,
        tokenizer: Any,
        end_ids: Collection[int],
        *,
        override: str | None = None,
        tool_format: ToolFormatName = "auto",
        reasoning_format: ReasoningFormatName = "auto",
        variables: Json | None = None,
        images: ImageMarkup | str = "this model reads only text",
    ) -> None:
        self.tokenizer, self._images = tokenizer, images
        self.text = override or getattr(tokenizer, "chat_template", None) or None  # or several
        self.exists = tokenizer is not None and bool(template_source(self.text))
        self.chosen = ChosenFormat(ReplyFormat(), "the model has no chat template")
        if not self.exists:
            return
        try:
            self._check_names(variables or {})
        except InvalidRequest as error:
            raise SetupError(str(error)) from None
        self._renderer = renderer = Renderer(tokenizer, override, variables or {})
        if override is not None:
            self._check_syntax()
        of_images, self._takes_parts = "", False
        if not isinstance(images, str):
            of_images = images.written + images.token  # so that they count as control tokens
            self._takes_parts = renderer.writes_for_image_part(images.marker)
        self._encoder = ChatEncoder(tokenizer, renderer.source + of_images)
        self.chooser = FormatChooser(tokenizer, renderer.source, TemplateAuthor(renderer), end_ids)
        self.chosen = self.chooser.choose(tool_format, reasoning_format)
        self._fittings = Fittings(renderer, self.chosen.format)
        self.knows_tools = self._fittings.knows_tools
        self._has_effort = "reasoning_effort" in renderer.source
        self._efforts = [
            effort
            for effort in _EFFORTS
            if self._has_effort and renderer.prompt({"reasoning_effort": effort})
        ]

    def encode(self, chat: Chat, fit: Fit = lambda text, _: text) -> list[int]:
        """The ids that `apply_chat_template` gives, except that the caller's text stays text."""
        if self.tokenizer is None:
            raise InvalidRequest("this model has no tokenizer, so it takes only token ids")
        if not self.exists:
            raise InvalidRequest(
                "messages: this model has no chat template; send a prompt instead, "
                "or start the server with --chat-template"
            )
        if not chat.messages:
            raise InvalidRequest("messages: give at least one message")
        if chat.add_generation_prompt and chat.continue_final_message:
            raise InvalidRequest("set add_generation_prompt or continue_final_message, not both")
        messages = [self._as_template_input(m, i) for i, m in enumerate(chat.messages)]
        for message, others in zip(messages, chat.other_fields, strict=False):
            message |= others
        # Tools that cannot be called are not worth spelling out.
        is_shown = chat.tool_choice != "none" or self._fittings.shows_tools
        tools = [tool.as_sent for tool in chat.tools if is_shown]
        given = ChatInput(messages, tools, self._variables(chat))
        try:
            if chat.images:
                return self._encode_with_images(chat, given, fit)
            fitting, text = self._first_that_fits(chat, given)

            def render(variant: ChatInput) -> str:
                return text if variant is given else self._render(chat, fitting, variant)

            return self._encoder.encode(given, render, fit)
        except RecursionError:
            raise InvalidRequest("messages: a tool call's arguments nest too deeply") from None

    def image_markup(self) -> ImageMarkup:
        if isinstance(self._images, str):
            raise InvalidRequest(f"images: not supported; {self._images}")
        return self._images

    def place_images(self, chat: Chat | None, token_ids: list[int]) -> tuple[PlacedImage, ...]:
        """`token_ids` are the chat's prompt."""
        images = chat.images if chat else []
        return place_images(images, token_ids, self.image_markup()) if images else ()

    def _encode_with_images(self, chat: Chat, given: ChatInput, fit: Fit) -> list[int]:
        markup, contents = self.image_markup(), [message.content for message in chat.messages]
        layouts = layouts_of(chat.images, markup)

        def marked(as_parts: bool) -> ChatInput:
            return given._replace(
                messages=image_marks.with_marks(given.messages, contents, as_parts)
            )

        def render(variant: ChatInput) -> str:
            return image_marks.expanded(self._render(chat, fitting, variant), layouts, markup)

        fitting, text = self._first_that_fits(chat, marked(False))
        image_marks.check_order(text, len(layouts))
        return self._encoder.encode(marked(self._takes_parts), render, fit)

    def _first_that_fits(self, chat: Chat, given: ChatInput) -> tuple[Fitting, str]:
        faults = []
        for fitting in self._fittings.candidates(has_tools=bool(given.tools)):
            try:
                return fitting, self._render(chat, fitting, given, is_checked=True)
            except InvalidRequest as error:
                faults.append(error)
        raise faults[0]

    def _render(
        self, chat: Chat, fitting: Fitting, given: ChatInput, is_checked: bool = False
    ) -> str:
        try:
            if is_checked and (len(given.messages) > 1 or given.tools):
                *history, last = given.messages
                last = last | {"content": "x"} if chat.continue_final_message else last
                fitting.check(given._replace(messages=[*history, last]), opens_turn=chat.opens_turn)
            if not chat.continue_final_message:
                return fitting.render(given, opens_turn=chat.opens_turn)
            thinking_on = self._renderer.thinking(True)
            return continued_prompt(given, self.chosen.format, thinking_on, fitting.render)
        except InvalidRequest:
            raise
        except Exception as error:  # a template can raise anything
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            raise InvalidRequest(f"messages: the chat template failed: {cause}") from error

    def _as_template_input(self, message: Message, index: int) -> Json:
        role = message.role
        if role not in ROLES and not self._encoder.names_role(role):
            raise InvalidRequest(f"messages.{index}.role: {role!r} is not {', '.join(ROLES)}")
        content = message.refusal if message.content is None else message.content
        if content is None and role != "assistant":
            raise InvalidRequest(f"messages.{index}.content: a {role} message needs content")
        extras = {
            "name": message.name,
            "tool_calls": [_as_template_call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
            "reasoning_content": message.reasoning_content or message.reasoning,
        }
        return {"role": role, "content": content or "", **{k: v for k, v in extras.items() if v}}

    def _variables(self, chat: Chat) -> Json:
        """The request's own, over what its `reasoning_effort` implies, over the operator's."""
        self._check_names(chat.template_kwargs)
        renderer, effort, implied = self._renderer, chat.reasoning_effort, {}
        if effort is not None:
            implied = renderer.thinking(effort != "none")
            is_optional = chat.effort_is_hint or effort == "none"
            if effort in self._efforts or (self._has_effort and not is_optional):
                implied["reasoning_effort"] = effort
            elif not (implied or is_optional):
                raise InvalidRequest(
                    "reasoning_effort: this model's chat template has no such setting"
                )
        return renderer.variables | implied | chat.template_kwargs

    def _check_names(self, variables: Json) -> None:
        if variables:
            own = inspect.signature(self.tokenizer.apply_chat_template).parameters
            for name in variables.keys() & {*own, "messages"} - {"documents"}:
                raise InvalidRequest(f"chat_template_kwargs: {name!r} is not a template variable")

    def _check_syntax(self) -> None:
        given = ChatInput([{"role": "user", "content": QUESTION}], [], {})
        try:
            self._renderer.render(given, opens_turn=True)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"chat_template: line {error.lineno}: {error.message}") from None
        except Exception:  # it may need variables that each request gives
            return


def _as_template_call(call: PastToolCall) -> Json:
    """Templates expect arguments as an object. A call that was cut short stays text."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(InvalidRequest):
            arguments = json_object(arguments or "{}", "arguments")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
