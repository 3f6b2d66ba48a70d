"""Reads an image file as a viewer would show it. Pillow is imported for the first one."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from shoal.engine.errors import InvalidRequest

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_ORIENTATION = 0x0112  # the EXIF tag
# For each of its values, the number of Pillow's `Transpose` that puts the picture upright.
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_SIDEWAYS = (5, 6, 7, 8)


def upright_size(data: bytes) -> tuple[int, int]:
    """Height and width, from the header alone."""
    with _opened(data) as image:
        width, height = image.size
        return (width, height) if _orientation(image) in _SIDEWAYS else (height, width)


def check_whole(data: bytes) -> None:
    with _opened(data) as image:
        image.draft(None, (1, 1))  # a JPEG is still read to its end, at an eighth of its size
        image.load()


def decode(data: bytes) -> "Image":
    """Upright and in RGB. Of an animation, the first frame."""
    with _opened(data) as image:
        return _as_seen(image)


def as_png(image: "Image") -> bytes:
    """A caller's own image as a file, with no loss."""
    file = io.BytesIO()
    with _explained():
        _as_seen(image).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image

    with _explained(), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
        yield image


@contextmanager
def _explained() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        raise InvalidRequest("it is not a JPEG, PNG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise InvalidRequest("it has too many pixels") from None
    except Exception as error:  # each decoder has errors of its own
        raise InvalidRequest(f"its file is broken: {error!s:.100}") from None


def _orientation(image: "Image") -> object:
    """A PNG's own method would decode it. Viewers show a picture whose EXIF is broken."""
    from PIL import Image

    try:
        return Image.Image.getexif(image).get(_ORIENTATION)
    except Exception:
        return None


def _as_seen(image: "Image") -> "Image":
    from PIL import Image

    turn = _TURNS.get(_orientation(image))  # type: ignore[call-overload]
    if image.mode.startswith("I;16"):  # converting would clip it at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()
    return image if turn is None else image.transpose(Image.Transpose(turn))
