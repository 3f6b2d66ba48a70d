"""The Serve deployment that holds an engine: its start, its health and its end.

A replica that finds a fault says why, kills its ranks and exits. Serve replaces a dead actor at
once, where an unhealthy one would get three checks and then a drain.
"""

import asyncio
import gc
import os
import sys
import time
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import ray
from ray import serve

from shoal.cluster.background import in_background, until
from shoal.cluster.config.model import Config
from shoal.cluster.on_ray import ray_internals
from shoal.cluster.on_ray.catalog_store import HeadCatalogStore
from shoal.cluster.on_ray.head import ask_head
from shoal.cluster.on_ray.pins import TEXT, Pins
from shoal.cluster.on_ray.router_actor import Member, model_key, router_name
from shoal.cluster.on_ray.site import Site
from shoal.cluster.replica import resources
from shoal.cluster.replica.host import EngineHost
from shoal.cluster.replica.ray_ranks import RayRanks
from shoal.cluster.replica.reports import RouterReports
from shoal.cluster.routing.autoscaling import Demand
from shoal.cluster.status import CheckStatus, RankStatus
from shoal.cluster.transfer.prefill import check_prefill
from shoal.cluster.transport import wire
from shoal.cluster.transport.console import Console, StartFailed
from shoal.cluster.transport.explanations import explain
from shoal.engine.errors import Unavailable
from shoal.engine.settings import EngineSettings
from shoal.worker.devices.availability import has_gpu_hardware
from shoal.worker.loading.fingerprint import FilesChanged

if TYPE_CHECKING:
    from shoal.worker.startup import RunningEngine

_BARELY_USED = 1e-3
_CAUSE_WAIT_S = 0.1
_HURRY_S = 5.0  # for the last streams' KV, within the time that Serve allows past a drain


class Replica:
    async def __init__(self, config: Config, site: Site) -> None:  # type: ignore[misc]
        site.settle_in()
        context = serve.get_replica_context()
        self._id = context.replica_id.unique_id
        self._config = config
        self._engine: RunningEngine | None = None
        self._ending: asyncio.Task[None] | None = None
        self._retiring: asyncio.Task[None] | None = None
        self._replacing: asyncio.Task[None] | None = None
        self._serves_until: float | None = None  # while it waits for its replacement
        self._handover_s = site.handover_s(config.replica_wait_s) or config.drain_timeout_s
        self._served_at_last_sample = 0
        self._console = await Console.open(site.console)
        self._reports = RouterReports(
            router_name(context.app_name), self._id, contested=config.most_replicas > 1
        )
        self._host = EngineHost(ray.util.get_node_ip_address(), self._reports, self._retire)
        actor_name = ray.get_runtime_context().get_actor_name() or ""
        endpoint = self._host.listener.endpoint
        member = Member(self._id, endpoint, actor_name, model_key(config), site.role)
        self._ranks = RayRanks(config)
        self._tasks = [
            asyncio.create_task(self._reports.run(member)),
            asyncio.create_task(self._watch()),
        ]
        await self._start(site)

    async def _start(self, site: Site) -> None:
        try:
            await self._open(site)
        except Exception as error:
            self._console.tell(StartFailed(explain(error)))
            self._ranks.close()
            fault = f"it could not start: {explain(error)}"
            await self._host.leave(fault, will_recur=isinstance(error, FilesChanged))
            raise

    async def _open(self, site: Site) -> None:
        self._engine = engine = await asyncio.to_thread(self._load, site)
        if self._host.state == "starting":  # it may have been scaled down meanwhile
            self._serve(engine)

    def _serve(self, engine: "RunningEngine") -> None:
        self._host.open(engine.loop, self._describe(engine), self._check)
        self._reports.follow(self._host)

    async def wake(self) -> None:
        """Does nothing. A call that waits for it is what makes Serve scale up from zero."""

    async def check_health(self) -> None:
        if self._serves_until is not None:  # the one way to have Serve start another beside it
            raise Unavailable("an operator drained it")
        for task in self._tasks:
            if task.done():
                task.result()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        assert self._engine is not None
        stats = self._engine.loop.stats()  # a prompt that another computes is the other's demand
        demand = Demand.of(stats)
        if stats.served != self._served_at_last_sample:
            # Short requests come and go between samples, and must not look like silence.
            self._served_at_last_sample = stats.served
            demand = demand._replace(utilization=max(demand.utilization, _BARELY_USED))
        return demand._asdict()

    async def __del__(self) -> None:
        """Serve awaits this when it scales down, redeploys or shuts down."""
        if self._serves_until is not None:
            left_s = self._serves_until - time.monotonic()
            await until(lambda: self._ending or self._retiring, left_s)
        if not (self._ending or self._retiring):
            run_on_s = self._config.drain_timeout_s
            await self._drain("it is being scaled down or replaced", run_on_s, _HURRY_S)
        await (self._ending or self._retiring or self._leave(None))

    def _load(self, site: Site) -> "RunningEngine":
        config = self._config
        self._progress("importing torch and transformers")
        from shoal.cluster.replica.changes import ChangeDesk, listed_version, open_as_listed
        from shoal.worker.startup import start_engine

        if site.working_folder and (config.logits_processors or config.stopping_criteria):
            sys.path.append(site.working_folder)  # last, so that it hides no installed package
        self._ranks.wait_for_locations()
        nodes = [location.placement.node for location in self._ranks.locations]
        settings, sharers = self._settings_here(nodes.count(nodes[0]))
        if site.unused_gpu_note and has_gpu_hardware():
            self._progress(site.unused_gpu_note)
        pins = Pins(site.deployment_id, config.model)
        store = HeadCatalogStore(site.deployment_id)
        checkpoint = open_as_listed(settings, store.read())
        if site.role == "prefill":
            check_prefill(settings, checkpoint.form)
        digests = {TEXT: checkpoint.digests[0]}
        pins.check(digests)
        engine = start_engine(
            settings,
            self._host.on_events,
            launcher=self._ranks,
            replicas_on_host=sharers,
            progress=self._progress,
            checkpoint=checkpoint,
            adapter_copies=ray_internals.session_folder() / "shoal-adapters",
        )
        try:
            for name, digest in engine.assistant_digests.items():
                digests[f"the files of the assistant {name!r}"] = digest
            if engine.ranks.head_digest:
                digests["the files of the draft_head"] = engine.ranks.head_digest
            pins.claim(digests)
            version = listed_version(store, engine, settings.adapters)
            reopen = partial(self._serve, engine)
            self._host.changes = ChangeDesk(
                self._host, engine, store.key, version, reopen, self._give_up
            )
        except BaseException:
            engine.close()
            raise
        gc.freeze()  # or each full collection walks torch and transformers, and delays a step
        return engine

    def _settings_here(self, ranks_here: int) -> tuple[EngineSettings, int]:
        """The engine's settings, and how many replicas divide this host's memory and cores."""
        return self._config.engine_settings(), resources.replicas_on_host(self._config, ranks_here)

    def _progress(self, line: str) -> None:
        self._host.reason = line
        self._console.notice(f"replica {self._id}: {line}")

    def _describe(self, engine: "RunningEngine") -> dict[str, Any]:
        group = engine.ranks
        ranks = [
            RankStatus(
                pid=rank.pid,
                device=rank.device,
                kv_heads=rank.kv_heads,
                stage=rank.stage,
                layers=rank.layers,
                node=location.placement.node,
                gpu=location.gpu,
                checks=[CheckStatus(**asdict(check)) for check in checks],
            ).model_dump()
            for rank, location, checks in zip(
                group.ranks, self._ranks.locations, group.checks, strict=True
            )
        ]
        return {
            "fingerprint": str(group.fingerprint),
            "kernels": group.kernels_name,
            "repeatable": group.repeatable,
            "ranks": ranks,
        }

    async def _watch(self) -> None:
        last_load = None
        while self._ending is None:
            self._check()
            self._host.heartbeat()
            if self._engine is not None:
                stats = self._engine.loop.stats()
                if last_load != (last_load := (stats.running, stats.waiting, stats.free_blocks)):
                    self._reports.note_change()
            await asyncio.sleep(wire.heartbeat_s(self._config.stall_timeout_s))

    def _check(self) -> bool:
        if self._engine and self._ending is None and (fault := self._find_fault(self._engine)):
            self._give_up(fault)
        return self._ending is None

    def _give_up(self, fault: str) -> None:
        if self._ending is None:
            self._host.departure = None  # a request that it handed over would escape suspicion
            self._stop_accepting(fault)
            self._ending = asyncio.create_task(self._fail(fault))

    async def _fail(self, fault: str) -> NoReturn:
        if self._config.num_ranks > 1:  # a follower's own exception takes a moment to arrive
            await asyncio.sleep(_CAUSE_WAIT_S)
        await self._exit(self._ranks.failure() or fault)

    def _find_fault(self, engine: "RunningEngine") -> str | None:
        limit_s = self._config.stall_timeout_s
        if engine.loop.busy_for_s > limit_s:
            return f"a step took more than {limit_s:g} s (stall_timeout_s)"
        if self._ranks.suspended_for_s() > limit_s:
            return f"a rank was suspended for more than {limit_s:g} s (stall_timeout_s)"
        try:
            engine.ranks.check()
        except Exception as error:
            return explain(error)
        return None if engine.loop.error is None else explain(engine.loop.error)

    def _retire(self, order: wire.Retire) -> None:
        if not order.replace_first:
            self._retire_now()
        elif self._replacing is None:
            self._replacing = asyncio.create_task(self._retire_once_replaced())

    async def _retire_once_replaced(self) -> None:
        if not await ask_head(lambda: resources.has_room_for_another(self._config)):
            self._retire_now()
        elif self._host.state == "ready":  # it may have begun to drain or to update meanwhile
            self._serves_until = time.monotonic() + self._handover_s
            self._host.announce("ready", "drained; it serves until its replacement is ready")

    def _retire_now(self) -> None:
        if not (self._ending or self._retiring):
            self._retiring = asyncio.create_task(self._drain_now())

    async def _drain_now(self) -> None:
        await self._drain("an operator drained it", 0, max(self._config.drain_timeout_s, _HURRY_S))
        await (self._ending or self._exit(None))

    async def _drain(self, reason: str, run_on_s: float, hurry_s: float) -> None:
        self._stop_accepting(reason)
        await self._host.hand_over(reason, run_on_s, hurry_s)

    def _stop_accepting(self, reason: str) -> None:
        self._host.announce("draining", reason)
        self._reports.accepting = False
        self._reports.note_change()

    async def _leave(self, fault: str | None) -> None:
        for task in self._tasks:
            task.cancel()
        self._tasks = []
        await self._host.leave(fault)
        if self._engine and fault is None:
            await in_background(self._engine.loop.save_kv)
        self._ranks.close()

    async def _exit(self, fault: str | None) -> NoReturn:
        try:
            await self._leave(fault)
        finally:
            os._exit(1)  # a stuck step would block any gentler way out
