"""Reads a call whose arguments are JSON. They are passed on as the model wrote them."""

import json
from collections.abc import Container
from typing import Protocol

import msgspec
import regex

from shoal.engine.chat.formats.description import Envelope
from shoal.engine.chat.reading.nesting import Nesting
from shoal.engine.chat.reading.values import as_json

_FIRST_KEY = regex.compile(r'\{\s*+"([^"]{0,64})"')
_OTHER_KEYS = ("type", "id", "name", "arguments", "parameters")


class CallReader(Protocol):
    """Reads one call. No attribute is changed in place, so `copy.copy` forks it."""

    name: str | None  # None until it proves to be a call
    is_done: bool

    def read(self, text: str, *, has_more: bool, is_cut: bool) -> tuple[str, str]:
        """Return more of the arguments, as JSON text, and what is left of `text`.

        One that is done with no name was not a call, and the first of those is all that it took.
        """


class JsonReader:
    def __init__(self, name: str) -> None:
        self.name: str | None = name
        self.is_done = False
        self._nesting = Nesting()

    def read(self, text: str, *, has_more: bool, is_cut: bool) -> tuple[str, str]:
        if not self._nesting.depth:
            start = text.lstrip()
            if not start and (has_more or is_cut):
                return "", text
            if not start.startswith("{"):
                self.is_done = True
                return "{}", text
            text = start
        self._nesting, count, self.is_done = self._nesting.advance(text, until=(0,))
        return text[:count], text[count:]


class EnvelopeReader:
    """With `names`, no markup vouches for the object, so it must look exactly like a call."""

    def __init__(self, envelope: Envelope, names: Container[str] | None, is_strict: bool) -> None:
        self.name: str | None = None
        self.is_done = False
        self._envelope = envelope
        self._names = names
        self._is_strict = is_strict  # then a call is only what the grammar would take for one
        self._keys = {*_OTHER_KEYS, envelope.name_key, envelope.arguments_key}
        self._nesting = Nesting()
        self._taken = ""
        self._is_in_arguments = False

    def read(self, text: str, *, has_more: bool, is_cut: bool) -> tuple[str, str]:
        arguments = ""
        while text and not self.is_done:
            until = (1,) if self._is_in_arguments else (0,) if self.name else (0, 2)
            self._nesting, count, reached = self._nesting.advance(text, until)
            piece, text = text[:count], text[count:]
            self.is_done = self._nesting.is_broken or not self._nesting.depth
            if self._is_in_arguments:
                arguments += piece
                self._is_in_arguments = not reached
            elif self.name is None:
                self._taken += piece
                arguments += self._look_at_head(reached)
        if self.name is None and (self.is_done or not has_more):
            self.is_done = True
            return "" if is_cut and self._names is None else self._taken, text
        return arguments, text

    def _look_at_head(self, at_bracket: bool) -> str:
        """Most calls prove themselves when their arguments open. The rest are read whole."""
        first = _FIRST_KEY.match(self._taken)
        if self._names is not None and first and first[1] not in self._keys:
            self.is_done = True
        elif at_bracket and self.is_done:
            return self._accept(self._taken) or ""
        elif at_bracket and self._taken.endswith("{") and self._may_open_arguments():
            self._is_in_arguments = self._accept(self._taken + "}}") is not None
        return "{" if self._is_in_arguments else ""

    def _may_open_arguments(self) -> bool:
        keys = f"{regex.escape(self._envelope.arguments_key)}|arguments|parameters"
        return regex.search(rf'"(?:{keys})"\s*:\s*\{{\Z', self._taken[-128:]) is not None

    def _accept(self, text: str) -> str | None:
        """Take the name of a whole object that is a call, and return its arguments."""
        try:
            fields = msgspec.json.decode(as_json(text) or "", type=dict[str, msgspec.Raw])
        except ValueError:
            return None

        def field(*keys: str) -> str:
            return next((bytes(fields[key]).decode() for key in keys if key in fields), "null")

        name = field(self._envelope.name_key, "name")
        arguments = field(self._envelope.arguments_key, "arguments", "parameters")
        if arguments.startswith('"'):
            arguments = json.loads(arguments).strip()
        if not (name.startswith('"') and (name := json.loads(name))):
            return None
        if self._names is not None and not (name in self._names and fields.keys() <= self._keys):
            return None
        keys = [key for key in fields if key != "type" or field("type") != '"function"']
        if self._names is not None and self._is_strict and keys[0] != self._envelope.name_key:
            return None
        self.name = name
        return "{}" if arguments in ("null", "") else arguments
