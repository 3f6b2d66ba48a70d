"""A custom tool takes plain text. The model writes that as a function's one string argument."""

import json
import re
from contextlib import suppress

from shoal.engine.errors import InvalidRequest
from shoal.engine.parsing import json_object

INPUT = "input"

_HEAD = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_HEX = "[0-9a-fA-F]"
_HIGH, _LOW = rf"\\u[dD][89abAB]{_HEX}{{2}}", rf"\\u[dD][c-fC-F]{_HEX}{{2}}"
_STRING_PART = re.compile(rf'[^"\\]+|{_HIGH}{_LOW}|\\u{_HEX}{{4}}|\\.', re.DOTALL)
_OPEN_ESCAPE = re.compile(rf"(?:{_HIGH})?(?:\\(?:u{_HEX}{{0,3}})?)?")


class FreeTextReader:
    """Reads that string out of the arguments as they arrive, however they are cut up."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_inside = self._is_over = False
        self.pieces: list[str] = []

    def feed(self, arguments: str) -> str:
        """Returns the new text."""
        if self._is_over:
            return ""
        unread, position, parts = self._unread + arguments, 0, []
        if not self._is_inside and (head := _HEAD.match(unread)):
            self._is_inside, position = True, head.end()
        while self._is_inside and not _OPEN_ESCAPE.fullmatch(unread, position):
            if (part := _STRING_PART.match(unread, position)) is None:
                self._is_over = True
                break
            parts.append(_unescaped(part[0]))
            position = part.end()
        self._unread = unread[position:]
        self.pieces += parts
        return "".join(parts)

    def finish(self, *, is_cut: bool) -> str:
        """A model may have written other arguments. Then the tool gets the likeliest text."""
        if self._is_inside or is_cut:
            return ""
        text: object = self._unread
        with suppress(InvalidRequest):
            given = json_object(self._unread, "arguments")
            text = given.get(INPUT, next(iter(given.values())) if len(given) == 1 else None)
        self.pieces.append(text if isinstance(text, str) else self._unread)
        return self.pieces[-1]


def _unescaped(part: str) -> str:
    if not part.startswith("\\"):
        return part
    try:
        character: str = json.loads(f'"{part}"')
    except ValueError:
        return part  # no escape of JSON's, so the model meant the backslash
    return "\ufffd" if "\ud800" <= character <= "\udfff" else character
