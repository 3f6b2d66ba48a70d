"""The replica of one of several models. It keeps to its share, and never fails Serve's start.

Serve gives a whole application up when a constructor has failed three times, and restarts a later
failure with no pause. So one that cannot load stays, says why, and tries again ever more slowly.
"""

import asyncio
import gc
import socket

import ray

from shoal.cluster.background import pause_after
from shoal.cluster.config.model import Config
from shoal.cluster.on_ray import ray_internals
from shoal.cluster.on_ray.load_attempts import LoadAttempts
from shoal.cluster.on_ray.site import Site
from shoal.cluster.replica import resources
from shoal.cluster.replica.deployment import Replica
from shoal.cluster.replica.ray_ranks import RayRanks
from shoal.cluster.routing.autoscaling import Demand
from shoal.cluster.sharing.hosts import ranks_on_a_host, share_host
from shoal.cluster.sharing.lineup import Lineup
from shoal.cluster.transport.explanations import explain
from shoal.engine.cache.memory_plan import Memory
from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.devices.host import host_memory, return_freed_memory, threads_per_rank
from shoal.worker.loading.text_files import fetch_model

_CRASHES_ALLOWED = 1  # Serve's own stop of a loading replica looks like one


class ListedReplica(Replica):
    async def __init__(  # type: ignore[misc]
        self, config: Config, site: Site, lineup: Lineup
    ) -> None:
        self._lineup = lineup
        self._site = site
        config = lineup.alone(config) if config.device == "cpu" else config
        await super().__init__(config, site)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        if self._engine is None:
            return Demand(0, 0)._asdict()
        return await super().record_autoscaling_stats()

    async def _start(self, site: Site) -> None:
        name = ray.get_runtime_context().get_actor_name() or self._id
        self._attempts = LoadAttempts(site.deployment_id, name)
        crashes = await asyncio.to_thread(self._attempts.count_crashes)
        if crashes > _CRASHES_ALLOWED:
            fault: str | None = f"{crashes} processes have died while loading it; is memory short?"
        else:
            fault = await self._try_to_load()
        if fault is not None:
            self._tasks.append(asyncio.create_task(self._keep_trying(fault, max(crashes, 1))))

    async def _keep_trying(self, fault: str | None, failures: int) -> None:
        while fault is not None and self._host.state != "draining":
            self._ranks.close()
            gc.collect()
            return_freed_memory(from_now_on=False)
            self._host.announce("failed", fault)
            await asyncio.sleep(pause_after(failures))
            if self._host.state != "failed":
                return
            self._host.announce("starting", "trying again")
            self._ranks = RayRanks(self._config)
            fault, failures = await self._try_to_load(), failures + 1

    async def _try_to_load(self) -> str | None:
        """Returns why it could not."""
        fault = None
        await asyncio.to_thread(self._attempts.begin)
        try:
            await asyncio.to_thread(self._check_without_torch)
            await self._open(self._site)
        except Exception as error:
            fault = explain(error)
        await asyncio.to_thread(self._attempts.end, has_loaded=fault is None)
        return fault

    def _check_without_torch(self) -> None:
        """One that fails here waits without torch in its memory."""
        fetch_model(self._config, weights=False)
        self._settings_here(ranks_on_a_host(self._config))

    def _settings_here(self, ranks_here: int) -> tuple[EngineSettings, int]:
        config, models = self._config, self._lineup.models
        replicas = resources.replicas_on_host(config, ranks_here)
        if config.device == "cuda":
            return config.engine_settings(), replicas
        own = [model.name for model in models].index(config.names[0])
        copies = [0 if each.refusal else resources.copies_on_host(each.config) for each in models]
        copies[own] = replicas
        if sum(copies) == replicas:
            return config.engine_settings(), replicas
        share = share_host(self._lineup, self._memory_at_first(), copies)[own]
        if share.refusal:
            raise SetupError(share.refusal)
        # Idle threads sleep, so only a model's own replicas divide the cores ahead of time.
        threads = config.threads or threads_per_rank(ranks_here * replicas)
        return share.config.model_copy(update={"threads": threads}).engine_settings(), 1

    def _memory_at_first(self) -> Memory:
        """As the first of the server's replicas on this host found it, before any had loaded."""
        key = f"{self._lineup.id}/memory of {socket.gethostname()}"
        total, available = host_memory()
        ray_internals.share_if_first(key, str(available))
        return Memory(total, int(ray_internals.shared_value(key) or available))

    def _progress(self, line: str) -> None:
        self._host.reason = line
        self._console.notice(f"{self._config.names[0]}: replica {self._id}: {line}")
