"""Reading text files as people save them."""

import codecs
import sys
from pathlib import Path

from shoal.engine.errors import SetupError

_BYTE_ORDER_MARKS = (  # UTF-32's begin like UTF-16's, so they come first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_lines(path: Path) -> list[str]:
    """The lines of a file, or of standard input for `-`, in any Unicode encoding and line ending.

    Bytes that are not UTF-8 become lone surrogates, so that they spoil their own line only:
    `require_unicode` finds them.
    """
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.expanduser().read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "strict")
    except UnicodeDecodeError:
        raise SetupError(f"{path} is cut short or is not text; save it as UTF-8") from None
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    lines = text.rstrip("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined end to end keep their byte order marks.
    return [line.lstrip("\ufeff") for line in lines.removesuffix("\n").split("\n")]


def read_data_lines(path: Path) -> list[str]:
    """As `read_lines`, with blanks for a Markdown fence that was pasted in around the data."""
    lines = read_lines(path)
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if filled and all(lines[index].startswith("```") for index in (filled[0], filled[-1])):
        lines[filled[0]] = lines[filled[-1]] = ""
    return lines


def require_unicode(line: str) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:
        raise ValueError("the text is not UTF-8; save the file as UTF-8") from None
    return line


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    if data[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if data[:1] == b"\0" else "utf-8"
