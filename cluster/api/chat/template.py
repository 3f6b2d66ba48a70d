"""Turns a conversation into a prompt, and tells from the template how replies are marked up."""

import inspect
import json
import re
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, cast

import jinja2

from shoal.cluster.api.chat.tools.formats import FORMATS, HERMES, LLAMA, ToolFormat
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.chat.conversation import Chat
from shoal.engine.chat.wire import Message, PastToolCall
from shoal.engine.errors import InvalidRequest, SetupError
from shoal.engine.parsing import Json, json_object
from shoal.engine.text.chat_prompt import (
    REASONING_MARKERS,
    ROLES,
    ChatEncoder,
    ChatInput,
    Fit,
    template_source,
)


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, override: str | None, tool_format: str) -> None:
        self._vocabulary = vocabulary
        self._override = override
        saved = vocabulary.tokenizer.chat_template if vocabulary.has_tokenizer else None
        chosen = override or saved or ""
        self.text = chosen or None  # or several, by name
        self._source = template_source(chosen)
        self.exists = bool(self._source)
        # A template that knows nothing of tools would drop them, so then they are written as text.
        self.knows_tools = "tools" in self._source
        self.tool_format = FORMATS.get(tool_format) or self._guess_tool_format()
        self.reasoning_markers = next(
            (m for m in REASONING_MARKERS if m.closer in self._source), None
        )
        if override is not None:
            self._try_override()

    @cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self._vocabulary.tokenizer, self._source)

    def encode(self, chat: Chat, fit: Fit = lambda text, _: text) -> list[int]:
        """The ids that `apply_chat_template` gives, except that the caller's text stays text."""
        encoder = self._encoder
        if not self._source:
            raise InvalidRequest(
                "messages: this model has no chat template; send a prompt instead, "
                "or start the server with --chat-template"
            )
        if not chat.messages:
            raise InvalidRequest("messages: give at least one message")
        if chat.add_generation_prompt and chat.continue_final_message:
            raise InvalidRequest("set add_generation_prompt or continue_final_message, not both")
        messages = [self._as_template_input(m, i) for i, m in enumerate(chat.messages)]
        given = ChatInput(messages, [tool.as_sent for tool in chat.tools], self._variables(chat))
        try:
            return encoder.encode(given, partial(self._render, chat), fit)
        except RecursionError:
            raise InvalidRequest("messages: a tool call's arguments nest too deeply") from None

    def _render(self, chat: Chat, given: ChatInput) -> str:
        messages, tools, variables = given
        try:
            if not self.knows_tools:
                offered = [] if chat.tool_choice == "none" else tools
                messages, tools = _spell_out(messages, offered, self.tool_format or HERMES), []
            rendered = self._vocabulary.tokenizer.apply_chat_template(
                messages,
                tools=cast(Any, tools or None),
                chat_template=self._override,
                add_generation_prompt=chat.opens_turn,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template can raise anything
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            raise InvalidRequest(f"messages: the chat template failed: {cause}") from error
        return cast(str, rendered)

    def _as_template_input(self, message: Message, index: int) -> Json:
        role = message.role
        if role not in ROLES and not self._encoder.names_role(role):
            raise InvalidRequest(f"messages.{index}.role: {role!r} is not {', '.join(ROLES)}")
        if role == "developer" and not self._encoder.names_role(role):
            role = "system"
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
        variables = dict(chat.template_kwargs)
        if variables:
            own = inspect.signature(self._vocabulary.tokenizer.apply_chat_template).parameters
            for name in variables.keys() & {*own, "messages"} - {"documents"}:
                raise InvalidRequest(f"chat_template_kwargs: {name!r} is not a template variable")
        if (effort := chat.reasoning_effort) is not None:
            if "reasoning_effort" in self._source:
                variables.setdefault("reasoning_effort", effort)
            elif "enable_thinking" in self._source:
                variables.setdefault("enable_thinking", effort != "none")
            elif effort != "none" and not chat.effort_is_hint:
                raise InvalidRequest(
                    "reasoning_effort: this model's chat template has no such setting"
                )
        return variables

    def _guess_tool_format(self) -> ToolFormat | None:
        if "<function=" in self._source or "<arg_key>" in self._source:
            return None  # these share Hermes' tags, but put XML between them
        if HERMES.opener in self._source or not self.knows_tools:
            return HERMES
        if re.search(r'ipython|python_tag|"parameters\\?": ', self._source):
            return LLAMA
        return None if "tool_calls" in self._source else HERMES

    def _try_override(self) -> None:
        try:
            self.encode(Chat([Message(role="user", content="Hello")]))
        except InvalidRequest as error:
            if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
                raise SetupError(f"chat_template: line {cause.lineno}: {cause.message}") from None


def _as_template_call(call: PastToolCall) -> Json:
    """Templates expect arguments as an object. A call that was cut short stays text."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(InvalidRequest):
            arguments = json_object(arguments or "{}", "arguments")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _spell_out(messages: list[Json], tools: list[Json], form: ToolFormat) -> list[Json]:
    """Rewrite tools, calls and results as plain turns."""
    spelt: list[Json] = []
    previous_role = None
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            written = [form.write(call["name"], call["arguments"]) for call in calls]
            message = {"role": role, "content": "\n".join(filter(None, [content, *written]))}
        elif role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
            if previous_role == "tool":  # many templates insist that speakers alternate
                content = f"{spelt.pop()['content']}\n{content}"
            message = {"role": "user", "content": content}
        spelt.append(message)
        previous_role = role
    if tools:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        guide = (
            f"You can call these tools:\n<tools>\n{listed}\n</tools>\n"
            f"To call one, write:\n{form.write('TOOL', {'ARGUMENT': 'VALUE'})}"
        )
        if spelt[0]["role"] == "system":
            guide = f"{spelt.pop(0)['content']}\n\n{guide}"
        spelt.insert(0, {"role": "system", "content": guide})
    return spelt
