"""Finds tool calls in a model's text as it arrives.

What comes out depends only on the text so far, never on how it was cut up. So a stream agrees
with the unstreamed reply, and a resumed one can rebuild its state. Whatever looked like a call
but was not one is handed back as text.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection

import msgspec

from shoal.cluster.api.chat.reasoning import split_before_marker
from shoal.cluster.api.chat.tools.formats import ToolFormat
from shoal.engine.messages import ToolCallDelta

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class _Brackets:
    """Follows the nesting of JSON text, without checking the rest of it."""

    def __init__(self) -> None:
        self.depth = 0
        self.broken = False  # met a tag, which cannot be JSON
        self._in_string = False
        self._escaped = False

    def advance(self, text: str, until: Collection[int]) -> tuple[int, bool]:
        """Read up to a bracket that leads to one of these depths: how far, and whether it did."""
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character == "<":
                self.broken = True
                return index, True
            elif character in "{[]}":
                self.depth += 1 if character in "{[" else -1
                if self.depth in until:
                    return index + 1, True
        return len(text), False


class ToolCallParser:
    """A state machine. Each state reads some of `_unread`, and says whether to go on."""

    def __init__(self, form: ToolFormat, names: Collection[str], *, parallel: bool) -> None:
        self._form = form
        self._names = names
        self._parallel = parallel
        self._state: Callable[[], bool] = self._text if form.opener else self._lead
        self._unread = ""
        self._lead_in = ""  # with `_object`, the text of what may be a call
        self._object = ""
        self._brackets = _Brackets()
        self._new_text = ""
        self._new_calls: list[ToolCallDelta] = []
        self.num_calls = 0

    def feed(self, text: str, *, final: bool) -> tuple[str, list[ToolCallDelta]]:
        """Return the new plain text, and the new pieces of calls."""
        self._unread += text
        while self._unread and self._state():
            pass
        if final and self._state != self._between:
            self._new_text += self._lead_in + self._object + self._unread
        news = self._new_text, self._new_calls
        self._new_text, self._new_calls = "", []
        return news

    def _text(self) -> bool:
        opener = self._form.opener
        if not opener:
            self._new_text += self._take(len(self._unread))
        elif (start := self._unread.find(opener)) < 0:
            safe, self._unread = split_before_marker(self._unread, opener)
            self._new_text += safe
        else:
            end_of_text = len(self._unread[:start].rstrip())
            self._new_text += self._take(end_of_text)
            self._lead_in = self._take(start - end_of_text + len(opener))
            self._state = self._lead
            return True
        return False

    def _lead(self) -> bool:
        """Before the object."""
        preamble = self._form.preamble
        self._lead_in += self._take(len(self._unread) - len(self._unread.lstrip()))
        if preamble and self._unread.startswith(preamble):
            self._lead_in += self._take(len(preamble))
        elif preamble.startswith(self._unread):
            return False
        elif self._unread.startswith("{"):
            self._brackets, self._state = _Brackets(), self._head
        else:
            self._give_back()
        return True

    def _head(self) -> bool:
        """In the object, until it proves to be a call. Most do when their arguments open."""
        count, reached = self._brackets.advance(self._unread, until=(0, 2))
        self._object += self._take(count)
        if self._brackets.broken:
            self._give_back()
        elif reached and self._brackets.depth == 0:
            self._take_whole_object()
        elif reached:
            head = _HEAD.fullmatch(self._object)
            if head and self._open_call(_decoded(head[1]), "{"):
                self._state = self._arguments
        return True

    def _take_whole_object(self) -> None:
        """A call with no arguments, or with its keys in another order."""
        call = _decoded(self._object)
        if isinstance(call, dict):
            arguments = call.get("arguments", call.get("parameters")) or {}
            if isinstance(arguments, str):
                arguments = _decoded(arguments)
            # With no tag around it, an object that has other keys too is more likely an answer.
            plain = self._form.opener or call.keys() <= {"type", "name", "arguments", "parameters"}
            if plain and isinstance(arguments, dict):
                text = json.dumps(arguments, ensure_ascii=False)
                if self._open_call(call.get("name"), text):
                    self._state = self._between
                    return
        self._give_back()

    def _arguments(self) -> bool:
        count, ended = self._brackets.advance(self._unread, until=(1,))
        piece = self._take(count)
        index = self.num_calls - 1
        if self._new_calls and self._new_calls[-1].index == index:
            self._new_calls[-1].arguments += piece
        elif piece and (self._parallel or index == 0):
            self._new_calls.append(ToolCallDelta(index, piece))
        if ended:
            self._state = self._tail
        return True

    def _tail(self) -> bool:
        """The rest of the object."""
        count, ended = self._brackets.advance(self._unread, until=(0,))
        self._take(count)
        if ended:
            self._state = self._between
        return True

    def _between(self) -> bool:
        """After a call: its closer, and whatever separates it from the next."""
        closer = self._form.closer
        if self._unread[0].isspace() or self._unread[0] in ";,":
            self._take(1)
        elif closer and self._unread.startswith(closer):
            self._take(len(closer))
        elif closer.startswith(self._unread):
            return False
        else:
            self._state = self._text if self._form.opener else self._lead
        return True

    def _open_call(self, name: object, arguments: str) -> bool:
        if not (name and isinstance(name, str) and (self._form.opener or name in self._names)):
            return False
        if self._parallel or self.num_calls == 0:
            call_id = f"call_{secrets.token_hex(12)}"
            self._new_calls.append(ToolCallDelta(self.num_calls, arguments, call_id, name))
        self.num_calls += 1
        self._lead_in = self._object = ""
        return True

    def _give_back(self) -> None:
        self._new_text += self._lead_in + self._object
        self._lead_in = self._object = ""
        self._state = self._text

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken


def _decoded(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
