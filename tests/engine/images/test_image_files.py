"""A file gives the picture that a viewer shows, or a clear error."""

import base64
import io
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from shoal.engine.errors import InvalidRequest
from shoal.engine.images import files
from shoal.engine.images.sources import GivenImage
from tests.vision_models import file_of, picture


def colour_of(data):
    files.check_whole(data)
    image = files.decode(data)
    assert (image.mode, image.size[::-1]) == ("RGB", files.upright_size(data))
    return image.getpixel((1, 1))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = file_of(picture(0), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert files.upright_size(data) == expected.size[::-1]
    assert files.decode(data).tobytes() == expected.tobytes()
    assert files.decode(files.as_file(Image.open(io.BytesIO(data)))).tobytes() == expected.tobytes()


def flat(mode, colour):
    return Image.new(mode, (6, 4), colour)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, 200, 10, 30])
    return image


FRAMES = {"save_all": True, "append_images": [flat("RGB", "blue")]}
WHITE, RED = (255, 255, 255), (255, 0, 0)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (file_of(flat("RGBA", (0, 0, 0, 0))), WHITE),
        (file_of(flat("RGBA", (0, 0, 0, 128)), "WEBP", lossless=True), (127, 127, 127)),
        (file_of(flat("LA", (0, 0))), WHITE),
        (file_of(flat("RGB", (1, 2, 3)), transparency=(1, 2, 3)), WHITE),
        (file_of(palette()), (200, 10, 30)),
        (file_of(palette(), transparency=1), WHITE),
        (file_of(palette(), "GIF", transparency=1), WHITE),
        (file_of(flat("1", 1)), WHITE),
        (file_of(flat("L", 90), "JPEG"), (90, 90, 90)),
        (file_of(Image.fromarray(np.full((4, 6), 0x8000, np.uint16))), (128, 128, 128)),
        (file_of(flat("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
        (file_of(flat("RGB", "red"), "JPEG", progressive=True, exif=b"Exif\0\0broken"), RED),
        *(
            (file_of(flat("RGB", "red"), kind, **FRAMES), RED)
            for kind in ("GIF", "PNG", "WEBP", "MPO")
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_any_kind_of_picture_becomes_what_is_seen(data, expected):
    assert colour_of(data) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(kind):
    data = file_of(picture(0), kind)
    for length in (0, 5, 20, len(data) // 2, len(data) - 40):
        with pytest.raises(InvalidRequest, match=r"not a JPEG, PNG|its file is broken"):
            files.check_whole(data[:length])


def test_a_palette_that_cannot_be_applied_is_found_by_the_check():
    data, chunk = file_of(palette()), b"tRNS" + b"\1" * 300
    at, whole = data.index(b"IDAT") - 4, (300).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    with pytest.raises(InvalidRequest, match="its file is broken"):
        files.check_whole(data[:at] + whole + data[at:])


def test_small_files_that_would_take_hours_or_gigabytes_are_refused():
    data = file_of(flat("RGB", "red"), "JPEG", progressive=True)
    scans = data[data.rindex(b"\xff\xda") : -2] * 100
    with pytest.raises(InvalidRequest, match="more than 100 scans"):
        files.check_whole(data[:-2] + scans + data[-2:])
    assert colour_of(data + scans) == pytest.approx(RED, abs=3)  # as a motion photo's video
    with pytest.raises(InvalidRequest, match="a side of 70000 pixels"):
        files.upright_size(file_of(Image.new("1", (1, 70000))))


def test_an_opened_photo_keeps_its_file_until_it_is_changed():
    data = file_of(picture(0), "JPEG")
    photo, smaller = Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data))
    assert GivenImage.of(photo).data == data
    photo.putpixel((1, 1), RED)
    assert colour_of(GivenImage.of(photo).data) == RED
    smaller.draft(None, (20, 12))
    assert files.upright_size(GivenImage.of(smaller).data) == (12, 20)


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "EPS", "ICO"])
def test_other_formats_are_refused(kind):
    with pytest.raises(InvalidRequest, match="it is not a JPEG, PNG, WebP or GIF file"):
        files.upright_size(file_of(picture(0), kind))


def test_a_data_url_may_be_written_in_several_ways():
    data = file_of(picture(0)) + b"\xff"
    usual = base64.b64encode(data).decode()
    for url in (
        f" DATA:;BASE64,{usual.rstrip('=')}\n",
        f"data:image/jpeg;name=a;base64,{base64.encodebytes(data).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
        f"data:image/png;base64,{quote(usual)}",
        f"data:image/png,{quote(data)}",
    ):
        assert GivenImage.from_url(url).data == data
    for url in (
        usual,
        "file:///a.png",
        "data:image/png;base64,b'AAAA'",
        "data:;base64,\u00e9",
        "data:",
    ):
        with pytest.raises(ValueError, match=r"not valid base64|starts with data:"):
            GivenImage.from_url(url)
