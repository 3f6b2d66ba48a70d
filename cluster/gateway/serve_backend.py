"""Joins a gateway's back end to Ray and to Serve."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import DeploymentStatusOverview

from shoal.cluster.background import in_background
from shoal.cluster.config.model import Config
from shoal.cluster.gateway.backend import ClusterBackend
from shoal.cluster.gateway.router_client import RouterClient
from shoal.cluster.on_ray import ray_internals
from shoal.cluster.on_ray.catalog_store import HeadCatalogStore
from shoal.cluster.on_ray.head import ask_head
from shoal.cluster.on_ray.router_actor import Member, router_name
from shoal.cluster.on_ray.site import Site
from shoal.cluster.status import ClusterStatus, ReplicaStatus, Role

_CONTROLLER_S = 0.5
_OVERVIEW_TTL_S = 1.0
_PREFILL_WANTED_S = 30.0  # after a long prompt, which did not wait for one


class ServeView:
    """What Serve's controller says of an application. One question serves every model."""

    def __init__(self, application: str) -> None:
        self.application = application
        self._answer: asyncio.Future[dict[str, DeploymentStatusOverview]] | None = None
        self._asked_at = 0.0

    async def of(self, deployment: str) -> DeploymentStatusOverview | None:
        """None unless it answers soon."""
        is_old = time.monotonic() - self._asked_at > _OVERVIEW_TTL_S
        if self._answer is None or (self._answer.done() and is_old):
            self._answer = in_background(self._ask)
            self._asked_at = time.monotonic()
        answer = self._answer
        await asyncio.wait([answer], timeout=_CONTROLLER_S)
        return answer.result().get(deployment) if answer.done() else None

    def _ask(self) -> dict[str, DeploymentStatusOverview]:
        try:
            return serve.status().applications[self.application].deployments
        except (KeyError, RayError, RayServeException):
            return {}


class _Kind(NamedTuple):
    role: Role
    handle: DeploymentHandle[Any]
    least: int


class ServeBackend(ClusterBackend):
    def __init__(
        self,
        config: Config,
        view: ServeView,
        replicas: DeploymentHandle[Any],
        prefill_replicas: DeploymentHandle[Any] | None,
        notice: Callable[[str], None],
        site: Site,
    ) -> None:
        self.router = RouterClient(router_name(view.application), config)
        store = HeadCatalogStore(site.deployment_id)
        super().__init__(config, self.router, _kill_replica, notice, store)
        # While its calls are refused, this says whether to wake a replica that tries again.
        self.wants_retry: bool | None = None
        self._view = view
        self._kinds: list[_Kind] = [_Kind("decode", replicas, config.min_replicas)]
        if prefill_replicas is not None:
            self._kinds.append(_Kind("prefill", prefill_replicas, config.of_prefill().min_replicas))
        waking = [self._wake_from_zero(kind) for kind in self._kinds if not kind.least]
        self.start(self.router.watch(self.fleet.meet), *waking)

    async def status(self) -> ClusterStatus:
        asked = asyncio.gather(*(self._view.of(k.handle.deployment_name) for k in self._kinds))
        status, overviews = await asyncio.gather(super().status(), asked)
        for kind, overview in zip(self._kinds, overviews, strict=True):
            status.pending = status.pending or _why_pending(kind, status.replicas, overview)
        return status

    async def _wake_from_zero(self, kind: _Kind) -> None:
        """Serve starts a replica when a call waits at a handle. Requests take no such call."""
        is_needed = self._needs_replica if kind.role == "decode" else self._needs_prefiller
        while True:
            await asyncio.sleep(0.1)
            if not is_needed():
                continue
            call: Any = await in_background(kind.handle.wake.remote)
            answered = asyncio.ensure_future(call)
            while is_needed() and not answered.done():
                await asyncio.wait([answered], timeout=0.1)
            call.cancel()
            await asyncio.gather(answered, return_exceptions=True)

    def _needs_replica(self) -> bool:
        if self.wants_retry is not None:
            return self.wants_retry
        # A new gateway wakes one too: only a replica shows that the model can be served.
        is_wanted = bool(self.queued) or not self.loaded.is_set()
        return is_wanted and not self.fleet.ready()

    def _needs_prefiller(self) -> bool:
        lacked_for_s = time.monotonic() - self._dispatcher.placing.lacked_prefiller_at
        return lacked_for_s < _PREFILL_WANTED_S and not self.fleet.prefillers()


def _why_pending(
    kind: _Kind, every: list[ReplicaStatus], overview: DeploymentStatusOverview | None
) -> str | None:
    replicas = [replica for replica in every if replica.role == kind.role]
    noun = "replica" if kind.role == "decode" else "prefill replica"
    for replica in replicas:
        if replica.state == "starting":
            return f"{noun} {replica.id} is starting: {replica.reason}"
        if replica.state == "failed":
            return f"{noun} {replica.id} could not load, and will try again: {replica.reason}"
    ready = sum(replica.state == "ready" for replica in replicas)
    # While it scales down, Serve still counts replicas that have already left.
    states = overview.replica_states if overview and overview.status != "DOWNSCALING" else {}
    wanted = sum(count for state, count in states.items() if state in ("STARTING", "RUNNING"))
    if ready >= max(wanted, kind.least):
        return None
    detail = " ".join(overview.message.split())[:500] if overview else ""
    return f"waiting for Ray to find room for a {noun} and start it. {detail}".strip()


def _kill_replica(member: Member) -> None:
    """Ray ends even a frozen process. Serve then removes its ranks and starts another."""

    def kill() -> None:
        with suppress(ValueError, RayError):  # it is gone already
            ray.kill(ray_internals.serve_actor(member.actor_name))

    ask_head(kill)
