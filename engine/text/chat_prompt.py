"""Encodes a chat so that only its template, and nothing that a caller wrote, makes control tokens.

A template may join, trim or wrap what it is given, so searching the input is not enough. The chat
is rendered again with a seal around every character that could be part of a control token. The
tokens that this rendering spells are the template's own.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shoal.engine.text.control_tokens import ControlTokens

Encode = Callable[[str], list[int]]
Change = Callable[[str], str]
Fit = Callable[[str, Encode], str]  # refuses a text that is too long, or gives the part to encode
ROLES = ("system", "developer", "user", "assistant", "tool")


# Such as <think>, [THINK], <mm:think> and <|START_THINKING|>. An assistant's turn may hold them.
REASONING_MARKER = re.compile(
    r"(<[|/]?[\w:|]{0,24}think[\w:]{0,24}\|?>|\[/?think\])", re.IGNORECASE
)


class ChatInput(NamedTuple):
    """All that a caller gives a template."""

    messages: list[dict[str, Any]]
    tools: list[Any]
    variables: dict[str, Any]


class ChatEncoder:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._controls = controls = ControlTokens(tokenizer, template)
        edges = {edge for spelling in controls.ids for edge in (spelling[0], spelling[-1])}
        marks = "".join(edge for edge in edges if not edge.isalnum() and not edge.isspace())
        self._marks = f"{marks}|\uff5c"
        bare = [re.escape(each) for each in controls.ids if not set(each) & set(self._marks)]
        self._bare = re.compile("|".join(bare) or "(?!)")
        self._names = {self._name(spelling) for spelling in controls.ids} - {""}

    def encode(
        self, given: ChatInput, render: Callable[[ChatInput], str], fit: Fit = lambda text, _: text
    ) -> list[int]:
        """For ordinary text, exactly the ids of `apply_chat_template`."""
        controls, text = self._controls, render(given)
        fitted = fit(text, self._encode)
        while (seal := f"q{secrets.randbelow(10**6):06}") in text.lower():
            pass
        sealed = self._render_sealed(given, render, seal, text)
        if sealed is text or controls.spelt_in(sealed) == controls.spelt_in(text):
            token_ids = self._encode(fitted)
            if controls.among(token_ids) == controls.spelt_in(fitted):  # normalizing made none
                return token_ids
        aliased = _unsealed(controls.with_aliases(sealed), seal)
        return controls.encode_aliased(fit(aliased, controls.encode_aliased))

    def names_role(self, role: object) -> bool:
        return f"'{role}'" in self._template or f'"{role}"' in self._template

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _name(self, text: str) -> str:
        """Of a token such as `</s>`. A template that writes `<{{ key }}>` needs no more."""
        return text.strip().strip(f"{self._marks}/")

    def _render_sealed(
        self, given: ChatInput, render: Callable[[ChatInput], str], seal: str, text: str
    ) -> str:
        names = {self._name(each) for each in _strings_in(given) if len(each) < 256} & self._names
        marked = self._with_marks_sealed(given, seal)
        unnamed = {name for name in names if name not in self._template}
        safe = self._with_names_sealed(marked, seal, unnamed)
        rendering = text if safe == given else render(safe)

        def try_sealing(more: set[str]) -> str | None:
            """The template may look for a name, such as "function". Then that must stay."""
            if (wider := self._with_names_sealed(marked, seal, unnamed | more)) == safe:
                return rendering
            try:
                trial = render(wider)
            except Exception:  # a template can raise anything
                return None
            return trial if _unsealed(trial, seal) == _unsealed(rendering, seal) else None

        doubtful = names - unnamed
        return (
            try_sealing(doubtful)
            or try_sealing({name for name in doubtful if try_sealing({name})})
            or rendering
        )

    def _with_marks_sealed(self, given: ChatInput, seal: str) -> ChatInput:
        table = {ord(mark): f"{seal}{mark}{seal}" for mark in self._marks}

        def sealed(text: str) -> str:
            return self._bare.sub(lambda m: m[0][0] + seal + m[0][1:], text.translate(table))

        def but_reasoning(text: str) -> str:
            parts = REASONING_MARKER.split(text)
            return "".join(part if index % 2 else sealed(part) for index, part in enumerate(parts))

        return self._changed(given, sealed, but_reasoning)

    def _with_names_sealed(self, given: ChatInput, seal: str, names: set[str]) -> ChatInput:
        def sealed(text: str) -> str:
            name = self._name(text) if len(text) < 256 else ""
            return text.replace(name, name + seal) if name in names else text

        return self._changed(given, sealed, sealed) if names else given

    def _changed(self, given: ChatInput, change: Change, of_assistant: Change) -> ChatInput:
        """Every string but the roles that the template knows."""

        def field(message: dict[str, Any], key: str) -> Any:
            role = message.get("role")
            is_known = str(role).isidentifier() and (role in ROLES or self.names_role(role))
            if key == "role" and is_known:
                return role
            may_reason = role == "assistant" and key in ("content", "reasoning_content")
            return _mapped(message[key], of_assistant if may_reason else change)

        messages = [{change(key): field(each, key) for key in each} for each in given.messages]
        variables = {key: _mapped(value, change) for key, value in given.variables.items()}
        return ChatInput(messages, _mapped(given.tools, change), variables)


def _mapped(value: Any, change: Change) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_mapped(key, change): _mapped(item, change) for key, item in value.items()}
    return [_mapped(item, change) for item in value] if isinstance(value, list | tuple) else value


def _strings_in(value: object) -> Iterator[str]:
    """Keys too."""
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            yield item
        elif isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            pending += item


def template_source(template: str | dict[str, str] | None) -> str:
    """A tokenizer may have several, by name."""
    return "\n".join(template.values()) if isinstance(template, dict) else template or ""


def _unsealed(text: str, seal: str) -> str:
    return text.replace(seal, "").replace(seal.upper(), "")
