"""A gateway's copy of a model's catalog, and the way to change it for all of them."""

import asyncio
import logging
from collections.abc import Callable

from msgspec.structs import replace

from shoal.cluster.catalog import Catalog, CatalogStore
from shoal.cluster.on_ray.head import ask_head
from shoal.engine.errors import Unavailable

logger = logging.getLogger(__name__)

_POLL_S = 0.25
_POLL_ALONE_S = 5.0  # a lone gateway makes every change itself
_STORE_S = 30.0
_TRIES = 64


class CatalogCopy:
    def __init__(self, store: CatalogStore, gateways: int) -> None:
        self.key = store.key
        self.current: Catalog | None = None  # until a replica has loaded
        self._store, self._is_alone = store, gateways == 1
        self._one_change = asyncio.Lock()

    async def follow(self) -> None:
        while True:
            try:
                self._take(await ask_head(self._store.read))
            except Exception:
                logger.debug("Ray's head did not answer", exc_info=True)
            await asyncio.sleep(_POLL_ALONE_S if self._is_alone and self.current else _POLL_S)

    async def change(self, edit: Callable[[Catalog], Catalog]) -> None:
        """`edit` is called again if another gateway gets in first, and may raise to refuse."""
        async with self._one_change:
            try:
                async with asyncio.timeout(_STORE_S):
                    self._take(await ask_head(lambda: self._write(edit)))
            except TimeoutError:
                raise Unavailable(
                    "Ray's head, which keeps such changes, does not answer; this one may still "
                    "take effect when it is back"
                ) from None

    async def spread(self) -> None:
        """Wait until the other gateways have seen what this one has."""
        await asyncio.sleep(0 if self._is_alone else 3 * _POLL_S)

    def _write(self, edit: Callable[[Catalog], Catalog]) -> Catalog:
        for _ in range(_TRIES):
            if (old := self._store.read()) is None:
                break
            if (new := edit(old)) == old:
                return old
            if self._store.write(new := replace(new, version=old.version + 1)):
                return new
        raise Unavailable("the model is still starting, or too many changes are being made")

    def _take(self, catalog: Catalog | None) -> None:
        if catalog and (self.current is None or catalog.version > self.current.version):
            self.current = catalog
