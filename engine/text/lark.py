"""Writing grammars in llguidance's Lark."""

import json


def literal(text: str) -> str:
    """A string that matches exactly `text`. Lark's strings are JSON's, but may not hold DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
