"""Ranks 1 to N-1 as actors in their replica's placement group."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import psutil
import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shoal.cluster.config.model import Config
from shoal.cluster.replica import resources
from shoal.cluster.transport.explanations import explain
from shoal.engine.errors import SetupError
from shoal.worker.ranks.launch import run_follower
from shoal.worker.ranks.spec import Placement, RankSpec

# NCCL's peer-to-peer transport needs each rank to see its neighbours' GPUs as well as its own.
KEEP_GPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}

_START_S = 600.0


class RankLocation(NamedTuple):
    """Where Ray put one rank."""

    pid: int
    placement: Placement
    gpu: int | None  # by the node's own numbering


def own_location() -> RankLocation:
    context = ray.get_runtime_context()
    assigned = next(iter(context.get_accelerator_ids().get("GPU", [])), None)
    index = 0
    if assigned is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = visible.split(",").index(assigned) if visible else int(assigned)
    node, address = context.get_node_id(), ray.util.get_node_ip_address()
    gpu = None if assigned is None else int(assigned) if assigned.isdecimal() else index
    return RankLocation(os.getpid(), Placement(node=node, address=address, gpu=index), gpu)


class Follower:
    def location(self) -> RankLocation:
        return own_location()

    def import_torch(self) -> None:
        import_module("shoal.worker.ranks.follower")

    def run(self, spec: RankSpec) -> None:
        run_follower(spec)


class RayRanks:
    """A `Launcher`. Its actors start at once, so that they import torch while rank 0 does."""

    def __init__(self, config: Config) -> None:
        group: Any = ray.util.get_current_placement_group()
        options = resources.actor_options(resources.rank_resources(config))
        follower: Any = ray.remote(Follower)
        self._actors = [
            follower.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    group, resources.bundle_index(config, rank)
                ),
                **options,
            ).remote()
            for rank in range(1, config.num_ranks)
        ]
        self._location_refs = [actor.location.remote() for actor in self._actors]
        for actor in self._actors:
            actor.import_torch.remote()
        self._own_location = own_location()
        self._failure: str | None = None
        self._neighbours: list[psutil.Process] = []
        self._suspended_at: float | None = None
        self.locations: list[RankLocation] = []

    def wait_for_locations(self) -> None:
        deadline, ranks = time.monotonic() + _START_S, range(1, len(self._location_refs) + 1)
        self.locations = [self._own_location, *(self._locate(rank, deadline) for rank in ranks)]
        here = self._own_location.placement.node
        self._neighbours = [
            psutil.Process(location.pid)
            for location in self.locations[1:]
            if location.placement.node == here
        ]

    def place(self, size: int) -> Sequence[Placement]:
        return [location.placement for location in self.locations[:size]]

    def start(self, specs: Sequence[RankSpec]) -> None:
        for actor, spec in zip(self._actors, specs, strict=True):
            actor.run.remote(spec).future().add_done_callback(partial(self._on_end, spec.rank))

    def failure(self) -> str | None:
        return self._failure

    def suspended_for_s(self) -> float:
        """How long calls have found a rank on this node stopped. While idle, no step would tell."""
        now = time.monotonic()
        with suppress(psutil.Error):
            if any(process.status() == psutil.STATUS_STOPPED for process in self._neighbours):
                self._suspended_at = self._suspended_at or now
                return now - self._suspended_at
        self._suspended_at = None
        return 0.0

    def close(self) -> None:
        actors, self._actors = self._actors, []
        if actors and self._failure is None:
            self._failure = "the ranks were closed"
        for process in self._neighbours:  # Ray would give a frozen one seconds to leave by itself
            with suppress(psutil.Error):
                process.kill()
        for actor in actors:
            ray.kill(actor)

    def _locate(self, rank: int, deadline: float) -> RankLocation:
        left_s = max(deadline - time.monotonic(), 0)
        try:
            location: RankLocation = ray.get(self._location_refs[rank - 1], timeout=left_s)
        except GetTimeoutError:
            raise SetupError(
                f"Ray did not start rank {rank} within {_START_S:g} s; its node may be out of "
                "reach, or still installing a runtime environment"
            ) from None
        except RayError as error:
            raise SetupError(
                f"Ray could not start rank {rank}; its node may be lost, or lack this version of "
                f"Shoal: {explain(error)}"
            ) from None
        return location

    def _on_end(self, rank: int, run: Future[None]) -> None:
        error = run.exception()
        if isinstance(error, RayTaskError):
            how = explain(error.cause)
        else:
            how = "another rank was lost" if error is None else "its process or its node was lost"
        self._failure = (
            self._failure or f"rank {rank} (pid {self.locations[rank].pid}) ended: {how}"
        )
