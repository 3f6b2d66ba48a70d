"""An image as a caller gives it, and a message's text that has some among it."""

import base64
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote_to_bytes

from shoal.engine.errors import InvalidRequest
from shoal.engine.images.files import as_file

# The types of a chat's parts that are images, and the keys that may hold one.
IMAGE_KEYS = {"image_url": ("image_url",), "image": ("image", "url", "path")}

_WEB = ("http://", "https://")
_USUAL_ALPHABET = bytes.maketrans(b"-_", b"+/")


@dataclass(slots=True)
class GivenImage:
    data: bytes = field(default=b"", repr=False)  # a file
    url: str | None = None  # from which `data` is yet to be fetched

    @classmethod
    def of(cls, value: Any) -> Self:
        """Raises `ValueError`. JSON can give only a URL, so no client can name a file."""
        if isinstance(value, str):
            return cls.from_url(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return cls(bytes(value))
        try:
            if isinstance(value, os.PathLike):
                return cls(Path(value).read_bytes())
            if hasattr(value, "getexif"):  # Pillow's
                return cls(as_file(value))
        except (OSError, InvalidRequest) as error:
            raise ValueError(f"the image cannot be read: {error}") from None
        raise ValueError(
            "the part has no image; give an image_url such as data:image/png;base64,..."
        )

    @classmethod
    def from_url(cls, url: str) -> Self:
        url = url.strip()
        if url[:8].lower().startswith(_WEB):
            return cls(url=url)
        head, comma, payload = url.partition(",")
        if not (comma and is_image_url(head)):
            raise ValueError("an image's URL starts with data:image/...;base64, or with https://")
        data = unquote_to_bytes(payload)
        return cls.from_base64(data) if head.lower().endswith("base64") else cls(data)

    @classmethod
    def from_base64(cls, text: str | bytes) -> Self:
        """In either alphabet, in lines or not, and with or without padding."""
        data = text.encode(errors="replace") if isinstance(text, str) else text
        data = data.translate(_USUAL_ALPHABET, b" \t\r\n").rstrip(b"=")
        try:
            return cls(base64.b64decode(data + b"=" * (-len(data) % 4), validate=True))
        except ValueError:
            raise ValueError("the image's data is not valid base64") from None

    @classmethod
    def from_part(cls, part: Mapping[str, Any]) -> Self:
        """OpenAI's part, whose `detail` is only a hint, or transformers'."""
        given = (part.get(key) for key in IMAGE_KEYS[part["type"]])
        value = next((each for each in given if each is not None), None)
        return cls.of(value.get("url") if isinstance(value, Mapping) else value)


def is_image_url(text: str) -> bool:
    return text[:8].lower().startswith(("data:", *_WEB))


ContentPiece = str | GivenImage


class TextWithImages(str):
    """It reads as its text alone. `pieces` has the images too, where they were given."""

    pieces: list[ContentPiece]


def joined_content(pieces: Iterable[ContentPiece], prefix: str = "") -> str:
    """Neighbouring texts become lines of one."""
    runs: list[list[str] | GivenImage] = []
    for piece in pieces:
        for each in piece.pieces if isinstance(piece, TextWithImages) else [piece]:
            if not isinstance(each, str):
                runs.append(each)
            elif runs and isinstance(runs[-1], list):
                runs[-1].append(each)
            else:
                runs.append([each])
    merged = ["\n".join(run) if isinstance(run, list) else run for run in runs]
    texts = [piece for piece in merged if isinstance(piece, str)]
    if len(texts) == len(merged):
        return prefix + "".join(texts)
    content = TextWithImages(prefix + "\n".join(texts))
    content.pieces = [prefix, *merged] if prefix else merged
    return content


def has_content(content: object) -> bool:
    return bool(content) or isinstance(content, TextWithImages)


def images_in(content: str | None) -> list[GivenImage]:
    pieces = content.pieces if isinstance(content, TextWithImages) else ()
    return [piece for piece in pieces if isinstance(piece, GivenImage)]


@contextmanager
def about_image(index: int) -> Iterator[None]:
    """Say which of a call's images is refused."""
    try:
        yield
    except InvalidRequest as error:
        raise type(error)(f"image {index + 1}: {error}") from None
