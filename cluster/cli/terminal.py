"""Showing other people's text, a model's included, without letting it drive the terminal."""

import re
import sys

# C0 and C1 controls but tab and newline, the bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters spelt out. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def complain(message: str) -> None:
    print(f"shoal: {one_line(message)}", file=sys.stderr, flush=True)
