"""Brings the replicas to the catalog's weights, one at a time. Every gateway does the same."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from shoal.cluster.catalog import Catalog
from shoal.cluster.gateway.catalog_copy import CatalogCopy
from shoal.cluster.gateway.fleet import Fleet, ReplicaLink
from shoal.cluster.gateway.stream import CallStream
from shoal.cluster.transport import wire
from shoal.engine.errors import Unavailable

_TICK_S = 0.05
_MOST_LOSSES = 2  # of replicas as they load, after which the weights are blamed


class Rollout:
    """`streams` gives those open at this gateway, and `is_in_use` whether they use a link."""

    def __init__(
        self,
        catalog: CatalogCopy,
        fleet: Fleet,
        streams: Callable[[], Iterable[CallStream]],
        is_in_use: Callable[[ReplicaLink], bool],
        replica_wait_s: float,
    ) -> None:
        self._catalog, self._fleet, self._streams = catalog, fleet, streams
        self._is_in_use, self._replica_wait_s = is_in_use, replica_wait_s
        self._known: dict[str, ReplicaLink] = {}
        self._losses: list[str] = []
        self._replacement_due = 0.0
        self._news = asyncio.Event()

    @property
    def expects_old_weights(self) -> bool:
        """The last replica that had them was lost, and its replacement will load them again."""
        return time.monotonic() < self._replacement_due

    def nudge(self) -> None:
        self._take_stock()
        self._news.set()

    async def run(self) -> None:
        while True:
            self._take_stock()
            is_busy = self._release_finished()
            if catalog := self._catalog.current:
                with suppress(Unavailable):  # it tries again
                    is_busy |= await self._advance(catalog)
            self._news.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _TICK_S if is_busy else 20 * _TICK_S)

    def own_links(self) -> list[ReplicaLink]:
        links = self._fleet.links.values()
        return [link for link in links if link.snapshot.catalog_key == self._catalog.key]

    def _take_stock(self) -> None:
        before, self._known = self._known, {link.id: link for link in self.own_links()}
        if (catalog := self._catalog.current) is None:
            return
        for link in self._known.values():
            link.is_outdated = _weights(link) not in (catalog.weights.digest, catalog.wanted.digest)
        if catalog.incoming is None:
            self._losses, self._replacement_due = [], 0.0
            return
        if self._known.keys() - before.keys():
            self._replacement_due = 0.0
        old = catalog.weights.digest
        is_left = any(
            _weights(link) == old for link in self._fleet.ready() if link.id in self._known
        )
        for link in (before[name] for name in before.keys() - self._known.keys()):
            if link.snapshot.is_loading and link.fault:
                self._losses.append(link.fault)
            elif link.fault and link.decodes and _weights(link) == old and not is_left:
                self._replacement_due = time.monotonic() + self._replica_wait_s

    def _release_finished(self) -> bool:
        """A stream may be off its replica, with a slow reader, and need its weights again."""
        waiting = [link for link in self._fleet.links.values() if link.is_finishing]
        for link in waiting:
            has_peer = any(_weights(other) == _weights(link) for other in self._fleet.ready())
            is_needed = (link.decodes and not has_peer) and any(
                stream.has_begun and stream.suits(link.fingerprint) for stream in self._streams()
            )
            if not (is_needed or self._is_in_use(link)):
                link.release()
        return bool(waiting)

    async def _advance(self, catalog: Catalog) -> bool:
        """Returns whether there is more to do."""
        links = self.own_links()
        behind = [link for link in links if link.ready and _weights(link) != catalog.wanted.digest]
        refusals = {
            link.id: refused[1]
            for link in behind
            if (refused := link.snapshot.refused) and refused[0] == catalog.version
        }
        if catalog.incoming and (refusals or len(self._losses) >= _MOST_LOSSES):
            causes = [f"replica {name}: {cause}" for name, cause in refusals.items()] + self._losses
            await self._end(catalog, replace(catalog, refusal=causes[0]))
        elif any(link.is_updating for link in links):
            pass
        elif willing := [link for link in behind if link.id not in refusals]:
            next_one = min(willing, key=lambda link: link.id)
            next_one.channel.send(wire.Update(catalog.wanted, catalog.version))
        elif catalog.incoming is None:
            return False
        elif not self.expects_old_weights:
            await self._end(catalog, replace(catalog, weights=catalog.incoming))
        return True

    async def _end(self, seen: Catalog, outcome: Catalog) -> None:
        def edit(latest: Catalog) -> Catalog:
            if latest.incoming != seen.incoming:  # another gateway has ended it
                return latest
            return replace(latest, weights=outcome.weights, incoming=None, refusal=outcome.refusal)

        await self._catalog.change(edit)


def _weights(link: ReplicaLink) -> str | None:
    return link.fingerprint.weights if link.fingerprint else None
