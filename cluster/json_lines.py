"""Reading JSON Lines so that one bad record spoils only itself."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from shoal.engine.text.files import require_unicode

_ARRAY_OF_RECORDS = re.compile(r'\s*\[\s*[{"]')


def json_records(lines: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """Each record with the number of its line. A bad one comes as the `ValueError` that says why.

    Indented objects are read too, and so is a file that is one array, whose records are numbered
    by their place in it. Blank lines and comments are skipped.
    """
    if (array := _whole_array(lines)) is not None:
        yield from enumerate(array, 1)
        return
    index = 0
    while index < len(lines):
        end = _record_end(lines, index)
        text = "\n".join(lines[index:end]).strip().removesuffix(",")
        if text and not text.startswith(("#", "//")):
            try:
                yield index + 1, _parse(text)
            except ValueError as error:
                yield index + 1, error
        index = end


def _whole_array(lines: Sequence[str]) -> list[Any] | None:
    text = "\n".join(lines)
    try:
        return list(_parse(text)) if _ARRAY_OF_RECORDS.match(text) else None
    except ValueError:
        return None


def _record_end(lines: Sequence[str], start: int) -> int:
    """One line on, or past the `}` that closes an indented object."""
    if lines[start].rstrip() != "{":
        return start + 1
    for index in range(start + 1, len(lines)):
        if lines[index].startswith("}"):
            return index + 1
        if lines[index].startswith("{"):
            return index
    return len(lines)


def _parse(text: str) -> Any:
    try:
        return json.loads(require_unicode(text), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"not valid JSON: {cause} at column {error.colno}") from None
    except RecursionError:
        raise ValueError("not valid JSON: nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key[:64]!r} appears twice")
        record[key] = value
    return record
