"""Checks a call's images, cheapest check first, and counts what the gateway holds of them."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from shoal.cluster.api.images.fetching import fetch, listed_url
from shoal.cluster.api.limits import at_most
from shoal.cluster.api.settings import ApiSettings
from shoal.cluster.api.telemetry.record import Record
from shoal.cluster.turns import SharedThreads
from shoal.engine.errors import InvalidRequest, Overloaded
from shoal.engine.images.files import check_whole, upright_size
from shoal.engine.images.placed import image_digest
from shoal.engine.images.sources import GivenImage, about_image

T = TypeVar("T")

FETCH_S = 20.0  # for all the images of one call
_FETCHES_AT_ONCE = 32
_REMEMBERED_FILES = 2**14


class ImageIntake:
    def __init__(self, settings: ApiSettings) -> None:
        self._hosts, self._limits = settings.image_hosts, settings.limits
        # A small file can hold many pixels, so none is read on the event loop.
        self._threads = SharedThreads("shoal-images", 2, each=2)
        self._fetching = asyncio.Semaphore(_FETCHES_AT_ONCE)
        self._by_tenant: Counter[str | None] = Counter()  # bytes
        self._by_call: Counter[int] = Counter()  # by the id of its record
        self._whole: set[bytes] = set()  # names of the files that were found so

    async def take(
        self,
        images: list[GivenImage],
        record: Record,
        work: Callable[[], T],
        salt: str | None = None,
    ) -> T:
        """`work` may read their headers. They are decoded only if that raises nothing."""
        run = partial(self._threads.run, record.caller.tenant or "")
        at_most(len(images), "images", "messages", self._limits, "max_images")
        for index, image in enumerate(images):
            with about_image(index):
                at_most(len(image.data), "bytes", "its file", self._limits, "max_image_size")
                if image.url is not None:
                    listed_url(image.url, self._hosts)
        self._hold(record, sum(len(image.data) for image in images))
        await self._fetch(images, record)
        await run(partial(self._check_pixels, images))
        result = await run(work)
        for index, image in enumerate(images):
            with about_image(index):
                await run(partial(self._check_whole, image.data, record.caller.salted(salt)))
        return result

    def release(self, record: Record) -> None:
        if size := self._by_call.pop(id(record), 0):
            self._by_tenant[record.caller.tenant] -= size

    def _hold(self, record: Record, size: int) -> None:
        """Beyond one call's worth, a tenant may take half of what the others have left."""
        tenant, held, limits = record.caller.tenant, self._by_tenant, self._limits
        own, left = held[tenant] + size, limits.max_held_image_size - held.total() - size
        is_greedy = tenant is not None and own > max(left, limits.max_body_size)
        if is_greedy or (left < 0 and held.total() > self._by_call[id(record)]):
            raise Overloaded(
                "too many images are waiting for answers (limits.max_held_image_size); try again"
            )
        held[tenant] += size
        self._by_call[id(record)] += size

    async def _fetch(self, images: list[GivenImage], record: Record) -> None:
        deadline = asyncio.get_running_loop().time() + FETCH_S
        for index, image in enumerate(images):
            if image.url is None:
                continue
            with about_image(index):
                try:
                    async with asyncio.timeout_at(deadline), self._fetching:
                        data = await fetch(image.url, self._hosts, self._limits)
                except TimeoutError:
                    raise InvalidRequest(f"it did not arrive within {FETCH_S:g} s") from None
            image.data, image.url = data, None
            self._hold(record, len(data))
            total = self._by_call[id(record)]
            at_most(total, "bytes of images", "messages", self._limits, "max_body_size")

    def _check_whole(self, data: bytes, salt: str | None) -> None:
        """Once, though each turn of a conversation sends it. Time tells nothing of other salts."""
        if (name := image_digest(image_digest(data) + ascii(salt).encode())) not in self._whole:
            check_whole(data)
            if len(self._whole) >= _REMEMBERED_FILES:
                self._whole.clear()
            self._whole.add(name)

    def _check_pixels(self, images: list[GivenImage]) -> None:
        total = 0
        for index, image in enumerate(images):
            with about_image(index):
                height, width = upright_size(image.data)
                size = f"{width} by {height}"
                at_most(height * width, "pixels", size, self._limits, "max_image_pixels")
            total += height * width
        at_most(total, "pixels", "messages", self._limits, "max_total_pixels")
