"""The `Backend` behind the fronts: one model's replicas, as a gateway sees them. It has no Ray."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, Protocol

from shoal.cluster.backend import Stream
from shoal.cluster.background import until
from shoal.cluster.catalog import CatalogStore
from shoal.cluster.config.model import Config
from shoal.cluster.gateway.catalog_copy import CatalogCopy
from shoal.cluster.gateway.changes import CatalogChanges
from shoal.cluster.gateway.dispatcher import Dispatcher
from shoal.cluster.gateway.fleet import ReplicaLink
from shoal.cluster.gateway.placing import Placer
from shoal.cluster.gateway.rebalancing import Arbiter, Rebalancing
from shoal.cluster.gateway.rollout import Rollout
from shoal.cluster.on_ray.router_actor import Member
from shoal.cluster.routing.messages import RouterSnapshot
from shoal.cluster.status import ClusterStatus, RouterStatus
from shoal.cluster.transport import wire
from shoal.engine.errors import NotFound, ShoalError, Unavailable
from shoal.engine.messages import Request
from shoal.engine.prompt_forms import PromptForm
from shoal.worker.loading.fingerprint import Fingerprint

_STRAGGLER_S = 30.0  # how long the first ready replica waits for those that started with it


class RouterHandle(Placer, Arbiter, Protocol):
    async def snapshot(self) -> tuple[int, RouterSnapshot] | None:
        """Its process id and its bookings, or None while it is down."""


class ClusterBackend:
    def __init__(
        self,
        config: Config,
        router: RouterHandle,
        kill: Callable[[Member], None],
        notice: Callable[[str], None],
        store: CatalogStore,
    ) -> None:
        self.model_name = config.model
        self.loaded = asyncio.Event()
        self._config = config
        self._router = router
        self._draining = False
        self._dispatcher = Dispatcher(config, router, kill, notice)
        self._dispatcher.expect_text("")
        self.fleet = self._dispatcher.fleet
        self._catalog = catalog = CatalogCopy(store, config.gateways)
        self._rollout = Rollout(
            catalog,
            self.fleet,
            self._dispatcher.streams,
            self._dispatcher.handovers.is_needed,
            config.replica_wait_s,
        )
        self._dispatcher.rollout = self._rollout
        self.changes = CatalogChanges(config, catalog, self._rollout)
        self._handover: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, *chores: Coroutine[Any, Any, None]) -> None:
        """Run the background work, and `chores` beside it. One must tell `fleet` of replicas."""
        own = (self.fleet.watch(), self._dispatcher.run(), self._wait_for_first_load())
        live = [self._catalog.follow(), self._rollout.run()]
        if self._config.rebalancing:
            live.append(Rebalancing(self._dispatcher, self._router).run())
        self._tasks = [asyncio.create_task(chore) for chore in (*chores, *own, *live)]

    def open(self, model_name: str, text_digest: str, form: PromptForm) -> None:
        """Say what the gateway has loaded. Until then no replica counts as ready."""
        self.model_name = model_name
        self._dispatcher.expect_text(text_digest, form)

    async def submit(
        self,
        requests: Sequence[Request],
        deadline: float | None = None,
        begun_by: Fingerprint | None = None,
    ) -> Stream:
        if self._draining:
            raise Unavailable("the server is shutting down")
        if (adapter := requests[0].adapter) and not adapter.digest:
            adapter = await self.changes.examined(adapter, deadline)
            requests = [replace(request, adapter=adapter) for request in requests]
        return await self._dispatcher.submit(requests, deadline, begun_by)

    @property
    def healthy(self) -> bool:
        return self.loaded.is_set() and not self._draining

    @property
    def max_model_len(self) -> int | None:
        return self._dispatcher.max_model_len

    @property
    def queued(self) -> int:
        return len(self._dispatcher.waiting) + self.changes.num_waiting

    async def status(self) -> ClusterStatus:
        refreshed = asyncio.gather(*(link.refresh() for link in self.fleet.links.values()))
        router, _ = await asyncio.gather(self._router.snapshot(), refreshed)
        replicas = [link.status() for link in self.fleet.links.values() if link.has_answered]
        router_status = RouterStatus(pid=None, policy=self._config.routing)
        if router is not None:
            pid, ledger = router
            router_status = RouterStatus(pid=pid, policy=ledger.policy, bookings=ledger.bookings)
            router_status.moves = ledger.moves
            for replica in replicas:
                replica.booked_blocks = ledger.booked_blocks.get(replica.id, 0)
        adapters, catalog = self.changes.adapters, self._catalog.current
        for replica in replicas:  # which knows them only by their digests
            resident = set(replica.adapters)
            replica.adapters = [name for name, each in adapters.items() if each.digest in resident]
        return ClusterStatus(
            adapters=list(adapters),
            weights=catalog.weights.source if catalog else None,
            model=self.model_name,
            router=router_status,
            replicas=replicas,
            queued=self.queued,
            max_model_len=self.max_model_len,
            last_death=self._dispatcher.last_death,
        )

    async def drain_replica(self, replica_id: str) -> None:
        link = self.fleet.links.get(replica_id)
        if link is None:
            raise NotFound(f"there is no replica {replica_id[:64]!r}")
        is_the_only_one = self.fleet.ready() == [link]
        link.channel.send(wire.Retire(replace_first=is_the_only_one))
        if is_the_only_one and (self._handover is None or self._handover.done()):
            self._handover = asyncio.create_task(self._retire_once_replaced(link))
        await link.refresh()

    def stop_admitting(self) -> None:
        self._draining = True

    def fail_all(self, error: ShoalError) -> None:
        self._dispatcher.fail_all(error)

    def check(self) -> None:
        """Raise whatever has ended a background task."""
        for task in self._tasks:
            if task.done():
                task.result()

    async def _retire_once_replaced(self, link: ReplicaLink) -> None:
        await until(lambda: self.fleet.ready() != [link])
        link.channel.send(wire.Retire())

    async def _wait_for_first_load(self) -> None:
        await until(lambda: self.fleet.usable() and self._catalog.current)
        links = self.fleet.links.values()
        await until(lambda: all(link.snapshot.state != "starting" for link in links), _STRAGGLER_S)
        self.loaded.set()
