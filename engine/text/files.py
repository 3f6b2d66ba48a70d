"""Reading text files as people save them: in any Unicode encoding, with any line ending."""

import json
import re
import sys
from pathlib import Path

from shoal.engine.errors import SetupError

_LINE_END = re.compile(r"\r\r?\n|\r")  # Windows doubles the \r of text that it converts twice
_JOINED_FILE_MARK = re.compile(r"^\ufeff+", re.MULTILINE)
_UNDECODED_BYTE = re.compile(r"[\udc80-\udcff]")
NOT_UNICODE = "the text is not UTF-8; save the file as UTF-8"


def read_text(path: Path) -> str:
    """The text of a file, or of standard input for `-`, with `\\n` for every line ending."""
    text = _decode(path)
    if bad := _UNDECODED_BYTE.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise SetupError(f"{_name(path)}, line {line}: {NOT_UNICODE}")
    return text


def read_lines(path: Path) -> list[str]:
    """As `read_text`, but a byte that is not UTF-8 spoils its own line only.

    It becomes a lone surrogate, which `require_unicode` finds.
    """
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    return _decode(path).removesuffix("\n").split("\n")


def read_data_lines(path: Path) -> list[str]:
    """As `read_lines`, with blanks for a Markdown fence that was pasted in around the data."""
    lines = read_lines(path)
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if filled and all(lines[index].startswith("```") for index in (filled[0], filled[-1])):
        lines[filled[0]] = lines[filled[-1]] = ""
    return lines


def require_unicode(line: str) -> str:
    if _UNDECODED_BYTE.search(line):
        raise ValueError(NOT_UNICODE)
    return line


def _name(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def _decode(path: Path) -> str:
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.expanduser().read_bytes()
        # This tells only the Unicode encodings apart. Detectors that also guess at code pages
        # garble short files, and every good line of a UTF-8 file that has one bad byte.
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{_name(path)} is cut short or is not text; save it as UTF-8") from None
    return _JOINED_FILE_MARK.sub("", _LINE_END.sub("\n", text.rstrip("\x1a")))
