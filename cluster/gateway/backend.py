"""The `Backend` behind the fronts: the dispatcher, joined to Ray and to Serve."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import DeploymentStatusOverview

from shoal.cluster.backend import Stream
from shoal.cluster.config.model import Config
from shoal.cluster.gateway.dispatcher import Dispatcher
from shoal.cluster.gateway.router_client import RouterClient
from shoal.cluster.on_ray.router_actor import Member, router_name
from shoal.cluster.status import ClusterStatus, ReplicaStatus, RouterStatus
from shoal.cluster.transport import wire
from shoal.engine.errors import NotFound, Unavailable
from shoal.engine.messages import Request
from shoal.engine.prompt_forms import PromptForm
from shoal.worker.loading.fingerprint import Fingerprint

_STRAGGLER_S = 30.0  # how long the first ready replica waits for those that started with it
_CONTROLLER_S = 0.5
_OVERVIEW_TTL_S = 1.0


class ClusterBackend:
    def __init__(
        self,
        config: Config,
        application: str,
        replicas: DeploymentHandle[Any],
        notice: Callable[[str], None],
    ) -> None:
        self.model_name = config.model
        self.loaded = asyncio.Event()
        self._config = config
        self._application = application
        self._replicas = replicas
        self._draining = False
        self.router = RouterClient(router_name(application, config), config)
        self._dispatcher = Dispatcher(config, self.router, _kill_replica, notice)
        self._dispatcher.expect_text("")
        self._fleet = self._dispatcher.fleet
        self._overview: asyncio.Task[DeploymentStatusOverview | None] | None = None
        self._overview_at = 0.0
        chores: list[Coroutine[Any, Any, None]] = [
            self.router.watch(self._fleet.meet),
            self._fleet.watch(),
            self._dispatcher.run(),
            self._wait_for_first_load(),
        ]
        if config.min_replicas == 0:
            chores.append(self._wake_from_zero())
        self._tasks = [asyncio.create_task(chore) for chore in chores]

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
        return await self._dispatcher.submit(requests, deadline, begun_by)

    @property
    def healthy(self) -> bool:
        return self.loaded.is_set() and not self._draining

    @property
    def max_model_len(self) -> int | None:
        return self._dispatcher.max_model_len

    @property
    def queued(self) -> int:
        return len(self._dispatcher.waiting)

    async def status(self) -> ClusterStatus:
        refreshed = asyncio.gather(*(link.refresh() for link in self._fleet.links.values()))
        router, overview, _ = await asyncio.gather(
            self.router.snapshot(), self._serve_overview(), refreshed
        )
        replicas = [link.status() for link in self._fleet.links.values() if link.has_answered]
        router_status = RouterStatus(pid=None, policy=self._config.routing)
        if router is not None:
            pid, ledger = router
            router_status = RouterStatus(pid=pid, policy=ledger.policy, bookings=ledger.bookings)
            for replica in replicas:
                replica.booked_blocks = ledger.booked_blocks.get(replica.id, 0)
        return ClusterStatus(
            model=self.model_name,
            router=router_status,
            replicas=replicas,
            queued=self.queued,
            max_model_len=self.max_model_len,
            last_death=self._dispatcher.last_death,
            pending=self._why_pending(replicas, overview),
        )

    async def drain_replica(self, replica_id: str) -> None:
        link = self._fleet.links.get(replica_id)
        if link is None:
            raise NotFound(f"there is no replica {replica_id[:64]!r}")
        link.channel.send(wire.Retire())
        await link.refresh()

    def stop_admitting(self) -> None:
        self._draining = True

    def fail_open_requests(self) -> None:
        self._dispatcher.fail_all(Unavailable("the server is shutting down"))

    def check(self) -> None:
        """Raise whatever has ended a background task."""
        for task in self._tasks:
            if task.done():
                task.result()

    async def _wait_for_first_load(self) -> None:
        while not self._fleet.ready():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        give_up_at = time.monotonic() + _STRAGGLER_S
        while any(link.snapshot.state == "starting" for link in self._fleet.links.values()):
            if time.monotonic() > give_up_at:
                break
            await asyncio.sleep(0.05)
        self.loaded.set()

    async def _wake_from_zero(self) -> None:
        """Serve starts a replica when a call waits at a handle. Requests take no such call."""
        while True:
            await asyncio.sleep(0.1)
            if not self._needs_replica():
                continue
            call: Any = await asyncio.to_thread(self._replicas.wake.remote)
            answered = asyncio.ensure_future(call)
            while self._needs_replica() and not answered.done():
                await asyncio.wait([answered], timeout=0.1)
            call.cancel()
            await asyncio.gather(answered, return_exceptions=True)

    def _needs_replica(self) -> bool:
        # A new gateway wakes one too: only a replica shows that the model can be served.
        is_wanted = bool(self._dispatcher.waiting) or not self.loaded.is_set()
        return is_wanted and not self._fleet.ready()

    async def _serve_overview(self) -> DeploymentStatusOverview | None:
        """What Serve's controller says of the replicas, if it answers soon."""
        is_old = time.monotonic() - self._overview_at > _OVERVIEW_TTL_S
        if self._overview is None or (self._overview.done() and is_old):
            self._overview = asyncio.create_task(asyncio.to_thread(self._ask_controller))
            self._overview_at = time.monotonic()
        overview = self._overview
        await asyncio.wait([overview], timeout=_CONTROLLER_S)
        return overview.result() if overview.done() else None

    def _ask_controller(self) -> DeploymentStatusOverview | None:
        try:
            application = serve.status().applications[self._application]
            return application.deployments[self._replicas.deployment_name]
        except (KeyError, RayError, RayServeException):
            return None

    def _why_pending(
        self, replicas: list[ReplicaStatus], overview: DeploymentStatusOverview | None
    ) -> str | None:
        for replica in replicas:
            if replica.state == "starting":
                return f"replica {replica.id} is starting: {replica.reason}"
        ready = sum(replica.state == "ready" for replica in replicas)
        # While it scales down, Serve still counts replicas that have already left.
        states = overview.replica_states if overview and overview.status != "DOWNSCALING" else {}
        wanted = sum(count for state, count in states.items() if state in ("STARTING", "RUNNING"))
        if ready >= max(wanted, self._config.min_replicas):
            return None
        detail = " ".join(overview.message.split())[:500] if overview else ""
        return f"waiting for Ray to find room for a replica and start it. {detail}".strip()


def _kill_replica(member: Member) -> None:
    """Ray ends even a frozen process. Serve then removes its ranks and starts another."""

    def kill() -> None:
        with suppress(ValueError, RayError):  # it is gone already
            ray.kill(ray.get_actor(member.actor_name))

    asyncio.get_running_loop().run_in_executor(None, kill)
