"""How a model writes an image in its prompt, and which of the tokens then take its features."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shoal.engine.errors import InvalidRequest
from shoal.engine.images.files import upright_size
from shoal.engine.images.placed import PlacedImage, image_digest, runs_of
from shoal.engine.images.sources import GivenImage, about_image


class ImageLayout(NamedTuple):
    text: str  # that replaces its marker
    num_tokens: int  # of those in the text, the ones that take features
    grid: tuple[int, int] | None = None  # as in `PlacedImage`


class ImageMarkup(Protocol):
    @property
    def token_id(self) -> int:
        """Of the token that takes features."""

    @property
    def token(self) -> str: ...

    @property
    def marker(self) -> str:
        """The token of `written` that a layout's text replaces."""

    @property
    def written(self) -> str:
        """What chat templates write for an image."""

    @property
    def is_bidirectional(self) -> bool: ...

    def layout(self, height: int, width: int) -> ImageLayout:
        """Raises `ValueError` for a size that the processor does not take."""


def layouts_of(images: Sequence[GivenImage], markup: ImageMarkup) -> list[ImageLayout]:
    layouts = []
    for index, image in enumerate(images):
        with about_image(index):
            if image.url is not None:
                raise InvalidRequest("no image is fetched here; give its bytes or a data: URL")
            height, width = upright_size(image.data)
            try:
                layouts.append(markup.layout(height, width))
            except InvalidRequest:
                raise
            except ValueError as error:
                raise InvalidRequest(
                    f"this model cannot take {width} by {height} pixels: {error!s:.200}"
                ) from None
    return layouts


def place_images(
    images: Sequence[GivenImage], token_ids: list[int], markup: ImageMarkup
) -> tuple[PlacedImage, ...]:
    layouts, token_id = layouts_of(images, markup), markup.token_id
    positions = [position for position, each in enumerate(token_ids) if each == token_id]
    if len(positions) != sum(layout.num_tokens for layout in layouts):
        raise InvalidRequest("messages: the chat template does not write each image once")
    placed, first = [], 0
    for image, (_, count, grid) in zip(images, layouts, strict=True):
        runs = runs_of(positions[first : (first := first + count)])
        digest = image_digest(image.data)
        placed.append(PlacedImage(image.data, digest, runs, grid, markup.is_bidirectional))
    return tuple(placed)
