"""A chat template, and the style of message that it expects."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

from shoal.engine.chat.formats.learn_arguments import PLAIN
from shoal.engine.chat.formats.probes import (
    NAMES,
    REASONING,
    TEXT,
    VALUE,
    ProbeCall,
    call_id,
    tool_of,
)
from shoal.engine.chat.prompting.image_marks import PART_MARK, as_content_parts
from shoal.engine.parsing import Json
from shoal.engine.text.chat_prompt import ChatInput, template_source

QUESTION = "Zqquestion"
PROBE_TOOLS = [tool_of(name, PLAIN) for name in NAMES]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_SWITCHES = ("enable_thinking", "thinking")
_IdStyle = Literal["given", "nine letters", "named", "named in its turn"]
_ID_STYLES: tuple[_IdStyle, ...] = ("given", "nine letters", "named")


@dataclass(frozen=True, slots=True)
class MessageStyle:
    """Templates disagree on these."""

    ids: _IdStyle = "given"
    arguments_as_text: bool = False
    no_content_as_null: bool = False
    content_as_parts: bool = False
    needs_reasoning: bool = False
    reasoning_key: str = _REASONING_KEYS[0]

    def of(self, messages: list[Json]) -> list[Json]:
        styled, count = [], 0
        unanswered: dict[str, list[str]] = {}  # the new ids of each given one, which may repeat
        for original in messages:
            message = dict(original)
            if "reasoning_content" in message or (self.needs_reasoning and _is_reply(message)):
                message[self.reasoning_key] = message.pop("reasoning_content", "")
            if calls := message.get("tool_calls"):
                first = 0 if self.ids == "named in its turn" else count
                message["tool_calls"] = [self._call(c, n) for n, c in enumerate(calls, first)]
                unanswered, count = {}, count + len(calls)
                for given, new in zip(calls, message["tool_calls"], strict=True):
                    unanswered.setdefault(given["id"], []).append(new["id"])
                if self.no_content_as_null:
                    message["content"] = message["content"] or None
            elif message["role"] == "tool" and self.ids != "given":
                ids = unanswered.get(message.get("tool_call_id", ""))
                message["tool_call_id"] = ids.pop(0) if ids else "call99999"
            if message["role"] == "user" and PART_MARK in message["content"]:
                message["content"] = as_content_parts(message["content"])
            elif self.content_as_parts:
                message["content"] = [{"type": "text", "text": message["content"] or ""}]
            styled.append(message)
        return styled

    def _call(self, call: Json, number: int) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        ids = {"given": call["id"], "nine letters": f"call{number:05}"}
        function = {"name": name, "arguments": arguments}
        return call | {"id": ids.get(self.ids, f"functions.{name}:{number}"), "function": function}


class Renderer:
    """`variables` are the operator's, under which the template is probed."""

    def __init__(self, tokenizer: Any, override: str | None, variables: Json) -> None:
        self._tokenizer, self._override = tokenizer, override
        self.source = template_source(override or tokenizer.chat_template)
        self.variables = variables
        self.style = MessageStyle()
        self._no_tools: list[Json] | None = None
        try:
            self.render(
                ChatInput([{"role": "user", "content": "a"}], [], variables), opens_turn=True
            )
        except Exception:  # it may loop over the tools without looking
            self._no_tools = []
        parts = MessageStyle(content_as_parts=True)
        if QUESTION not in self.prompt({}) and QUESTION in self.prompt({}, parts):
            self.style = parts
        self.switches = [name for name in _SWITCHES if self._is_switch(name)]
        self.style = self._learn_style()

    def render(self, given: ChatInput, *, opens_turn: bool) -> str:
        return self._render(given, self.style, opens_turn)

    def attempt(
        self,
        messages: list[Json],
        variables: Json,
        *,
        opens_turn: bool = False,
        style: MessageStyle | None = None,
    ) -> str:
        """For probes. Empty if the template fails, even with no tools."""
        for tools in (PROBE_TOOLS, []):
            given = ChatInput(messages, tools, self.variables | variables)
            try:
                return self._render(given, style or self.style, opens_turn)
            except Exception:  # a template can raise anything
                continue
        return ""

    def prompt(self, variables: Json, style: MessageStyle | None = None) -> str:
        messages = [{"role": "user", "content": QUESTION}]
        return self.attempt(messages, variables, opens_turn=True, style=style)

    def writes_for_image_part(self, marker: str) -> bool:
        prompt = self.attempt([{"role": "user", "content": PART_MARK + QUESTION}], {})
        return QUESTION in prompt and prompt.count(marker) == 1

    def thinking(self, is_on: bool) -> Json:
        return dict.fromkeys(self.switches, is_on)

    def _render(self, given: ChatInput, style: MessageStyle, opens_turn: bool) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                style.of(given.messages),
                tools=given.tools or self._no_tools,
                chat_template=self._override,
                add_generation_prompt=opens_turn,
                tokenize=False,
                **given.variables,
            )
        )

    def _is_switch(self, name: str) -> bool:
        if not re.search(rf"\b{name}\b", self.source):
            return False
        on, off = self.prompt({name: True}), self.prompt({name: False})
        return bool(on) and (name == _SWITCHES[0] or on != off)

    def _learn_style(self) -> MessageStyle:
        def shown(style: MessageStyle, reply: Json, *more: Json) -> str:
            messages = [{"role": "user", "content": QUESTION}, reply, *more]
            return self.attempt(messages, self.thinking(True), style=style)

        needs_reasoning = not shown(self.style, reply_of("", TEXT, []))
        plain_call = reply_of("", "", [(NAMES[0], PLAIN)])
        plain_call["tool_calls"][0]["id"] = "call_with_a_long_id"
        result = {"role": "tool", "content": "Done.", "tool_call_id": "call_with_a_long_id"}

        def rank(style: MessageStyle) -> tuple[bool, ...]:
            text = shown(style, plain_call, result) or shown(style, plain_call)
            call = text.partition(QUESTION)[2].partition("Done.")[0]
            is_whole = VALUE in call and NAMES[0] in call
            return is_whole, is_whole and str(PLAIN) not in call, is_whole and "Done." in text

        best = replace(self.style, needs_reasoning=needs_reasoning)
        for as_null, as_text, ids in product((False, True), (False, True), _ID_STYLES):
            if "tool_calls" not in self.source or all(rank(best)):
                break
            other = replace(best, ids=ids, arguments_as_text=as_text, no_content_as_null=as_null)
            best = max(best, other, key=rank)
        if best.ids == "given" and f"functions.{NAMES[0]}:0" in shown(best, plain_call):
            best = replace(best, ids="named in its turn")  # as the template numbers the calls
        thoughtful = [reply_of(REASONING, TEXT, []), reply_of(REASONING, "", [(NAMES[0], PLAIN)])]
        for key in (key for key in _REASONING_KEYS if key in self.source):
            keyed = replace(best, reasoning_key=key)
            if any(REASONING in shown(keyed, reply) for reply in thoughtful):
                return keyed
        return best


class TemplateAuthor:
    """Writes probe replies by rendering them as the last turn of a conversation."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._variables = renderer.thinking(True)
        settings = [self._variables, {}, renderer.thinking(False)]
        prompts = [renderer.prompt(variables).rpartition(QUESTION)[2] for variables in settings]
        # A template may list the tools after the question.
        self._start = prompts[0].rfind(NAMES[1]) + 1
        self.prompts = [prompt[self._start :] for prompt in dict.fromkeys(prompts)]

    def write(self, reasoning: str = "", text: str = "", calls: Sequence[ProbeCall] = ()) -> str:
        messages = [{"role": "user", "content": QUESTION}, reply_of(reasoning, text, calls)]
        rendered = self._renderer.attempt(messages, self._variables)
        return rendered.rpartition(QUESTION)[2][self._start :]


def reply_of(reasoning: str, text: str, calls: Sequence[ProbeCall]) -> Json:
    written = [
        {"id": call_id(i), "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    extras = {"reasoning_content": reasoning, "tool_calls": written}
    return {"role": "assistant", "content": text, **{k: v for k, v in extras.items() if v}}


def _is_reply(message: Json) -> bool:
    return bool(message["role"] == "assistant")
