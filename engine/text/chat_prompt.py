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
Fit = Callable[[str, Encode], str]  # refuses a text that is too long, or gives the part to encode
ROLES = ("system", "developer", "user", "assistant", "tool")


class Markers(NamedTuple):
    opener: str
    closer: str


REASONING_MARKERS = (
    Markers("<think>", "</think>"),
    Markers("[THINK]", "[/THINK]"),
    Markers("<seed:think>", "</seed:think>"),
)
_REASONING = "|".join(re.escape(marker) for pair in REASONING_MARKERS for marker in pair)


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
        self._risky = re.compile("|".join([*bare, f"[{re.escape(self._marks)}]"]))
        self._risky_or_reasoning = re.compile(f"({_REASONING})|{self._risky.pattern}")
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
        names = {self._name(each) for each in strings_in(given) if len(each) < 256} & self._names
        chosen = {name for name in names if name not in self._template}
        safe = self._sealed(given, seal, chosen)
        rendering = text if safe == given else render(safe)
        # The template may look for one of these, such as "function". Then it must stay as it is.
        for name in sorted(names - chosen):
            if (wider := self._sealed(given, seal, chosen | {name})) == safe:
                continue
            try:
                trial = render(wider)
            except Exception:  # a template can raise anything
                continue
            if _unsealed(trial, seal) == _unsealed(rendering, seal):
                chosen, safe, rendering = chosen | {name}, wider, trial
        return rendering

    def _sealed(self, given: ChatInput, seal: str, names: set[str]) -> ChatInput:
        def around(found: re.Match[str]) -> str:
            return found[0] if found.lastindex else f"{seal}{found[0][0]}{seal}{found[0][1:]}"

        def sealed(value: Any, risky: re.Pattern[str] = self._risky) -> Any:
            if isinstance(value, str):
                is_name = len(value) < 256 and self._name(value) in names
                marked = risky.sub(around, value)
                return marked.replace(name := self._name(value), name + seal) if is_name else marked
            if isinstance(value, dict):
                return {sealed(key): sealed(item, risky) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [sealed(item, risky) for item in value]
            return value

        def field(message: dict[str, Any], key: str) -> Any:
            role = message.get("role")
            if (
                key == "role"
                and str(role).isidentifier()
                and (role in ROLES or self.names_role(role))
            ):
                return role
            may_reason = role == "assistant" and key in ("content", "reasoning_content")
            return sealed(message[key], self._risky_or_reasoning if may_reason else self._risky)

        messages = [{sealed(key): field(each, key) for key in each} for each in given.messages]
        variables = {key: sealed(value) for key, value in given.variables.items()}
        return ChatInput(messages, sealed(given.tools), variables)


def strings_in(value: object) -> Iterator[str]:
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
