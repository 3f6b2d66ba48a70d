"""An image rides through the rewrites as a mark in its message's text.

In a user's message the mark becomes an image part, if the template takes those. Elsewhere it stays
text, since templates drop or refuse the images of a tool's result.
"""

import itertools
import re
import secrets
from collections.abc import Iterator, Sequence

from shoal.engine.errors import InvalidRequest
from shoal.engine.images.markup import ImageLayout, ImageMarkup
from shoal.engine.images.sources import TextWithImages
from shoal.engine.parsing import Json

_SECRET = f"Z{secrets.token_hex(8)}"
PART_MARK = f"{_SECRET}Z"
_ANY_MARK = re.compile(rf"{_SECRET}(\d*)Z")


def with_marks(messages: list[Json], contents: Sequence[str | None], as_parts: bool) -> list[Json]:
    """`contents` are the messages' own, as they were given."""
    numbers = itertools.count()
    return [
        message | {"content": _marked(content, numbers, as_parts and message["role"] == "user")}
        if isinstance(content, TextWithImages)
        else message
        for message, content in zip(messages, contents, strict=True)
    ]


def _marked(content: TextWithImages, numbers: Iterator[int], as_parts: bool) -> str:
    def mark() -> str:
        return PART_MARK if as_parts else f"{_SECRET}{next(numbers)}Z"

    return "".join(piece if isinstance(piece, str) else mark() for piece in content.pieces)


def as_content_parts(content: str) -> list[Json]:
    parts: list[Json] = []
    for text in content.split(PART_MARK):
        parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
    return parts[:-1]


def check_order(prompt: str, count: int) -> None:
    """Of a rendering in which every mark has stayed text."""
    if _ANY_MARK.findall(prompt) != [*map(str, range(count))]:
        raise InvalidRequest("messages: this model's chat template would drop or reorder images")


def expanded(prompt: str, layouts: Sequence[ImageLayout], markup: ImageMarkup) -> str:
    """If a caller's text spells the marker too, only the sealed rendering can tell them apart.

    The plain one then gets no marker at all, so that `ChatEncoder` goes by the other.
    """
    first, *rest = _ANY_MARK.sub(lambda _: markup.written, prompt).split(markup.marker)
    if len(rest) != len(layouts):
        return "".join([first, *rest])
    return first + "".join(each.text + after for each, after in zip(layouts, rest, strict=True))
