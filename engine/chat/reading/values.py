"""One argument's text as JSON text, of a type that its schema allows. Digits are never changed."""

import json
import re

import msgspec

from shoal.engine.chat.schemas import ValueSchema

_ESCAPE_OR_RUN = re.compile(
    r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)|[^\\]+",
    re.DOTALL,
)
_QUOTED = r""" "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' """
_WORDS = {"True": "true", "False": "false", "None": "null", "none": "null", "(": "[", ")": "]"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def unescaped(text: str) -> str:
    """The inside of a JSON or Python string, as the inside of a JSON one."""

    def convert(found: re.Match[str]) -> str:
        piece = found[0]
        if piece[0] != "\\":
            return quoted(piece)[1:-1]
        if piece[1] in '"\\/bfnrt' or (piece[1] == "u" and len(piece) > 2):
            return piece
        if len(piece) > 2:
            return json.dumps(chr(int(piece[2:], 16)))[1:-1]
        return "'" if piece[1] == "'" else quoted(piece)[1:-1]

    return _ESCAPE_OR_RUN.sub(convert, text)


def as_json(text: str, inner_quote: str = "") -> str | None:
    """Data that is written as JSON, as Python, or with bare keys. None if it is none of those."""
    text = text.strip()
    if not inner_quote and _is_json(text):
        return text
    mark = re.escape(inner_quote) or "(?!)"
    parts = rf"""{mark}(?P<raw>.*?){mark} | (?P<quoted>{_QUOTED})
        | (?:{mark}|["']).*  # never closed: looking again from each later quote would be quadratic
        | (?<=[{{,])\s*+(?!{mark})(?P<key>[^\s"',:{{}}\[\]][^,:{{}}\[\]]*+)(?=:)
        | ,(?=\s*+[\]}})]) | \w+ | [()]"""

    def convert(found: re.Match[str]) -> str:
        if found["quoted"]:
            return f'"{unescaped(found[0][1:-1])}"'
        if found["raw"] is not None or found["key"]:
            return quoted(found["raw"] if found["key"] is None else found["key"].strip())
        return "" if found[0] == "," else _WORDS.get(found[0], found[0])

    converted = re.sub(parts, convert, text, flags=re.DOTALL | re.VERBOSE)
    return converted if _is_json(converted) else None


def typed(text: str, wanted: ValueSchema, *, may_be_bare: bool, inner_quote: str = "") -> str:
    """`may_be_bare` says that a string would stand here with no quotes around it."""
    data = as_json(text, inner_quote)
    if data is None or (may_be_bare and data[0] == '"'):
        return quoted(text)
    types = wanted.types()
    if not may_be_bare and types != {"string"}:
        return data
    if types and "string" not in types:
        return data
    is_prose = text.lstrip().startswith(("(", "none")) or wanted.lists(text)
    return quoted(text) if data[0] != '"' and (is_prose or not wanted.fits(data)) else data


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True
