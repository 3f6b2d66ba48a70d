"""Follows the brackets and strings of JSON or Python text, without checking the rest of it."""

from collections.abc import Container
from typing import NamedTuple

_ESCAPABLE = "\"'"


class Nesting(NamedTuple):
    quotes: str = '"'
    depth: int = 0
    open_quote: str = ""
    is_escaped: bool = False
    is_broken: bool = False  # it met markup, which is no part of a value

    def advance(self, text: str, until: Container[int]) -> tuple["Nesting", int, bool]:
        """Read up to a bracket that leads to one of these depths: how far, and whether it did."""
        quotes, depth, quote, is_escaped, _ = self
        for index, character in enumerate(text):
            if is_escaped:
                is_escaped = False
            elif quote:
                is_escaped = character == "\\" and quote in _ESCAPABLE
                quote = "" if character == quote else quote
            elif character in quotes:
                quote = character
            elif character == "<" or "\ud800" <= character <= "\udfff":
                return Nesting(quotes, depth, is_broken=True), index, True
            elif character in "{[()]}":
                depth += 1 if character in "{[(" else -1
                if depth in until:
                    return Nesting(quotes, depth), index + 1, True
        return Nesting(quotes, depth, quote, is_escaped), len(text), False
