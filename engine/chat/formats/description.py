"""A reply's format, as data. The reader, the grammar and the writer all follow it.

Its strings are markup: text as the model writes it, with holes such as «name» for what varies.
"""

from collections.abc import Iterator
from typing import Final

import msgspec

NAME: Final = "«name»"
ARGUMENTS: Final = "«arguments»"
KEY: Final = "«key»"
ID: Final = "«id»"
INDEX: Final = "«index»"
FILLER: Final = "«filler»"  # a few words that mean nothing, or none

JSON_TYPES: Final = ("string", "number", "boolean", "null", "array", "object")


class Thinking(msgspec.Struct, frozen=True):
    opener: str
    closer: str
    model_opens: bool = True  # otherwise only a prompt ever writes the opener
    closer_is_common: bool = False  # every prompt ends with it, so there it closes nothing
    other_openers: tuple[str, ...] = ()
    other_closers: tuple[str, ...] = ()


class JsonArguments(msgspec.Struct, frozen=True, tag=True):
    """One JSON object, after markup that has the name."""


class Envelope(msgspec.Struct, frozen=True, tag=True):
    """One JSON object that holds both the name and the arguments."""

    shape: str = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
    name_key: str = "name"
    arguments_key: str = "arguments"


class ValueForm(msgspec.Struct, frozen=True):
    """What surrounds one argument. Whitespace next to the value is padding, and no more is cut."""

    opener: str  # has the key
    closer: str
    types: tuple[str, ...] = JSON_TYPES
    is_escaped: bool = False  # by backslashes


class KeyedArguments(msgspec.Struct, frozen=True, tag=True):
    """Each argument by itself: as tags, or as in a Python call."""

    forms: tuple[ValueForm, ...]
    separator: str = ""
    # Lists and objects are JSON or Python, unless one of these is set.
    inner_quote: str = ""  # it surrounds their strings, and their keys are bare
    item_key: str = ""  # they are more tags, and those of a list have this key


class CallFormat(msgspec.Struct, frozen=True):
    firsts: tuple[str, ...]  # up to the first call's arguments; the usual way, then any others
    next: str | None  # between the arguments of two calls
    end: str
    arguments: JsonArguments | Envelope | KeyedArguments
    text_break: str = ""  # between text and the first call
    follows_text: bool = True  # otherwise a call that no tag marks can only start an answer
    strays: tuple[str, ...] = ()  # as `firsts`: mistakes that are read, but never forced
    other_ends: tuple[str, ...] = ()


class Marker(msgspec.Struct, frozen=True, array_like=True):
    """Markup that is one token. The same letters in other tokens are plain text."""

    spelling: str
    token_id: int
    is_special: bool


class ReplyFormat(msgspec.Struct, frozen=True):
    thinking: Thinking | None = None
    text_openers: tuple[str, ...] = ()  # first an answer's, and last that of text beside calls
    text_closer: str = ""
    calls: CallFormat | None = None
    markers: tuple[Marker, ...] = ()

    @property
    def is_plain(self) -> bool:
        return not (self.thinking or self.text_openers or self.text_closer or self.calls)

    def markup(self) -> Iterator[str]:
        """Every string of it."""
        pending = [msgspec.to_builtins(msgspec.structs.replace(self, markers=()))]
        while pending:
            if isinstance(item := pending.pop(), str):
                yield item
            elif isinstance(item, dict | list | tuple):
                pending += item.values() if isinstance(item, dict) else item
