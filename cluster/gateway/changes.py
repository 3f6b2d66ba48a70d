"""What an operator's calls do: a replica examines the files, and then the catalog changes."""

import asyncio
import itertools
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

from msgspec.structs import replace

from shoal.cluster.background import until
from shoal.cluster.catalog import Catalog, Edition
from shoal.cluster.config.model import Config
from shoal.cluster.gateway.admission import queue_is_full
from shoal.cluster.gateway.catalog_copy import CatalogCopy
from shoal.cluster.gateway.fleet import ReplicaLink
from shoal.cluster.gateway.rollout import Rollout
from shoal.cluster.transport import wire
from shoal.engine.errors import (
    DeadlineExceeded,
    InvalidRequest,
    NotFound,
    Overloaded,
    SetupError,
    Unavailable,
)
from shoal.engine.inputs import Adapter

MAX_ADAPTERS = 4096
_MAX_QUESTIONS = 1024
_LOOK_S = 0.05


class CatalogChanges:
    def __init__(self, config: Config, catalog: CatalogCopy, rollout: Rollout) -> None:
        self.num_waiting = 0  # calls that need a replica to start
        self._config, self._catalog, self._rollout = config, catalog, rollout
        self._configured = {name: Adapter(name, at, "") for name, at in config.adapters.items()}
        self._questions = itertools.count()

    @property
    def adapters(self) -> Mapping[str, Adapter]:
        """Until a replica has read the config's own, they have no digests: see `examined`."""
        return self._catalog.current.adapters if self._catalog.current else self._configured

    async def examined(self, adapter: Adapter, deadline: float | None) -> Adapter:
        """One of the config's adapters, once a replica has read it. This wait is a queue too."""
        if not self._catalog.current and self.num_waiting >= max(self._config.max_queued, 1):
            raise queue_is_full(self._config)
        try:
            async with asyncio.timeout_at(deadline):
                await self._replica()
        except TimeoutError:
            raise DeadlineExceeded("the deadline passed before a replica was ready") from None
        return self.adapters.get(adapter.name) or _raise_not_found(adapter.name)

    async def load_adapter(self, name: str, source: str) -> Adapter:
        verdict = await self._examine(source, name)
        adapter = Adapter(name, verdict.source, verdict.digest)

        def edit(catalog: Catalog) -> Catalog:
            if name not in catalog.adapters and len(catalog.adapters) >= MAX_ADAPTERS:
                raise InvalidRequest(f"{MAX_ADAPTERS} adapters are loaded; unload one first")
            return replace(catalog, adapters=catalog.adapters | {name: adapter})

        await self._change(edit)
        return adapter

    async def unload_adapter(self, name: str) -> None:
        def edit(catalog: Catalog) -> Catalog:
            if name not in (adapters := catalog.adapters):
                _raise_not_found(name)
            return replace(catalog, adapters={n: a for n, a in adapters.items() if n != name})

        await self._change(edit)

    async def update_weights(self, source: str) -> Edition:
        """The update goes on if its caller leaves."""
        verdict = await self._examine(source)
        edition = Edition(verdict.source, verdict.digest)

        def edit(catalog: Catalog) -> Catalog:
            if catalog.incoming and catalog.incoming.digest != edition.digest:
                raise Unavailable(f"an update to {catalog.incoming.source!r} is still under way")
            return replace(catalog, incoming=edition, refusal=None)

        await self._catalog.change(edit)
        self._rollout.nudge()
        await until(lambda: not _is_taking(self._catalog.current, edition))
        catalog = self._catalog.current
        await self._catalog.spread()
        if catalog and catalog.weights.digest != edition.digest:
            cause = catalog.refusal or "another update followed it"
            raise SetupError(f"the update was given up, and the old weights return: {cause}")
        return edition

    async def _change(self, edit: Callable[[Catalog], Catalog]) -> None:
        await self._catalog.change(edit)
        await self._catalog.spread()

    async def _examine(self, source: str, adapter_name: str | None = None) -> wire.Verdict:
        for _ in range(2):
            link = await self._replica()
            if len(link.questions) >= _MAX_QUESTIONS:
                raise Overloaded("too many adapters and weights are waiting to be examined")
            verdict = await link.ask(wire.Examine(next(self._questions), source, adapter_name))
            if verdict and verdict.fault:
                raise InvalidRequest(verdict.fault)
            if verdict:
                return verdict
        raise Unavailable("two replicas were lost while they examined the files")

    async def _replica(self) -> ReplicaLink:
        limit_s = self._config.replica_wait_s
        give_up_at = time.monotonic() + limit_s
        while True:
            links = [link for link in self._rollout.own_links() if link.ready or link.is_updating]
            if links and self._catalog.current:
                return min(links, key=lambda link: (not link.ready, len(link.questions)))
            if time.monotonic() > give_up_at:
                raise Unavailable(f"no replica was ready within {limit_s:g} s (replica_wait_s)")
            self.num_waiting += 1
            try:
                await asyncio.sleep(_LOOK_S)
            finally:
                self.num_waiting -= 1


def _is_taking(catalog: Catalog | None, edition: Edition) -> bool:
    """Another caller may have named another source of the same weights."""
    return bool(catalog and catalog.incoming and catalog.incoming.digest == edition.digest)


def _raise_not_found(name: str) -> NoReturn:
    raise NotFound(f"there is no adapter {name[:128]!r}")
