"""Reading JSON Lines so that one bad record spoils only itself."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

from shoal.engine.errors import SetupError
from shoal.engine.text.files import require_unicode

_ARRAY_OF_RECORDS = re.compile(r'\s*\[\s*[{"]')


def stream_lines(path: Path) -> Iterator[str]:
    """As `read_data_lines`, for a file that may not fit in memory."""
    try:
        source: Any = sys.stdin.buffer if str(path) == "-" else io.FileIO(path.expanduser())
        with io.BufferedReader(source) as data:
            encoding = json.detect_encoding(data.peek(4)[:4])
            for line in io.TextIOWrapper(data, encoding, "surrogateescape"):
                yield "" if line.startswith("```") else line.strip("\ufeff\x1a\n")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path} is cut short or is not text; save it as UTF-8") from None


def json_records(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each record with the number of its line. A bad one comes as the `ValueError` that says why.

    Indented objects are read too, and so is a file that is one array, whose records are numbered
    by their place in it. Only an array is held in memory. Blank lines and comments are skipped.
    """
    numbered = dropwhile(lambda pair: not pair[1].strip(), enumerate(lines, 1))
    start = [next(numbered, (1, ""))]
    if start[0][1].lstrip().startswith("["):
        start += numbered
        if (array := _whole_array("\n".join(line for _, line in start))) is not None:
            yield from enumerate(array, 1)
            return
    for number, text in _record_texts(chain(start, numbered)):
        text = text.strip().removesuffix(",")
        if text and not text.startswith(("#", "//")):
            try:
                yield number, _parse(text)
            except ValueError as error:
                yield number, error


def _whole_array(text: str) -> list[Any] | None:
    try:
        return list(_parse(text)) if _ARRAY_OF_RECORDS.match(text) else None
    except ValueError:
        return None


def _record_texts(numbered: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Each line alone, but an indented object as far as the `}` that closes it."""
    opened_at, held = 0, list[str]()
    for number, line in numbered:
        if held and not line.startswith("{"):
            held.append(line)
            if line.startswith("}"):
                yield opened_at, "\n".join(held)
                held = []
            continue
        if held:
            yield opened_at, "\n".join(held)
        opened_at, held = number, [line] if line.rstrip() == "{" else []
        if not held:
            yield number, line
    if held:
        yield opened_at, "\n".join(held)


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
