"""Joins a gateway's back end to Ray and to Serve."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import DeploymentStatusOverview

from shoal.cluster.config.model import Config
from shoal.cluster.gateway.backend import ClusterBackend
from shoal.cluster.gateway.router_client import RouterClient
from shoal.cluster.on_ray import ray_internals
from shoal.cluster.on_ray.catalog_store import HeadCatalogStore
from shoal.cluster.on_ray.router_actor import Member, router_name
from shoal.cluster.on_ray.site import Site
from shoal.cluster.status import ClusterStatus, ReplicaStatus

_CONTROLLER_S = 0.5
_OVERVIEW_TTL_S = 1.0


class ServeBackend(ClusterBackend):
    def __init__(
        self,
        config: Config,
        application: str,
        replicas: DeploymentHandle[Any],
        notice: Callable[[str], None],
        site: Site,
    ) -> None:
        self.router = RouterClient(router_name(application, config), config)
        super().__init__(
            config, self.router, _kill_replica, notice, HeadCatalogStore(site.deployment_id)
        )
        self._application = application
        self._replicas = replicas
        self._overview: asyncio.Task[DeploymentStatusOverview | None] | None = None
        self._overview_at = 0.0
        waking = [self._wake_from_zero()] if config.min_replicas == 0 else []
        self.start(self.router.watch(self.fleet.meet), *waking)

    async def status(self) -> ClusterStatus:
        status, overview = await asyncio.gather(super().status(), self._serve_overview())
        status.pending = self._why_pending(status.replicas, overview)
        return status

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
        is_wanted = bool(self.queued) or not self.loaded.is_set()
        return is_wanted and not self.fleet.ready()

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
            ray.kill(ray_internals.serve_actor(member.actor_name))

    asyncio.get_running_loop().run_in_executor(None, kill)
