"""Reads an image file as a viewer would show it. Pillow is imported for the first one."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.engine.errors import InvalidRequest

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_ORIENTATION = 0x0112  # the EXIF tag
# For each of its values, the number of Pillow's `Transpose` that puts the picture upright.
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_SIDEWAYS = (5, 6, 7, 8)
_LONGEST_SIDE = 65535  # a JPEG's. Widening a far taller strip to a tower's square takes gigabytes
_MOST_SCANS = 100  # cameras write about ten. Each can take a few bytes, and passes over every pixel
_JPEG_START, _SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")

# It logs a line for each faulty tag of a file's EXIF, and there can be thousands.
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")


def upright_size(data: bytes) -> tuple[int, int]:
    """Height and width, from the header alone."""
    with _opened(data) as image:
        (width, height), is_sideways = image.size, _orientation(image) in _SIDEWAYS
    if (side := max(width, height)) > _LONGEST_SIDE:
        raise InvalidRequest(f"it has a side of {side} pixels, and the most is {_LONGEST_SIDE}")
    return (width, height) if is_sideways else (height, width)


def check_whole(data: bytes) -> None:
    """Raises whatever `decode` would, in less time and memory."""
    if data.startswith(_JPEG_START):
        _check_scans(data)
    with _opened(data) as image:
        image.draft(None, (1, 1))  # a JPEG is still read to its end, at an eighth of its size
        _as_seen(image.crop((0, 0, 1, 1)))


def decode(data: bytes) -> "Image":
    """Upright and in RGB. Of an animation, the first frame."""
    with _opened(data) as image:
        return _as_seen(image)


def as_file(image: Any) -> bytes:
    """A caller's own Pillow image, with no loss. As a PNG, a photo would be many times larger."""
    if image.format in ("JPEG", "MPO") and _is_only_opened(image):
        image.fp.seek(0)
        return bytes(image.fp.read())
    file = io.BytesIO()
    with _explained():
        _as_seen(image).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def _is_only_opened(image: Any) -> bool:
    """Reading or changing its pixels empties `tile`, and `draft` sets `decoderconfig`."""
    return bool(image.tile and image.fp and not image.decoderconfig and image.tell() == 0)


def _check_scans(data: bytes) -> None:
    """Of the first picture. Phones put thumbnails inside its segments, and videos after its end."""
    count = at = 0
    while (found := _SEGMENT.search(data, at)) and found[0] != _JPEG_END:
        at = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        if (count := count + (found[0] == _SCAN)) > _MOST_SCANS:
            raise InvalidRequest(f"it is a JPEG of more than {_MOST_SCANS} scans")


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
