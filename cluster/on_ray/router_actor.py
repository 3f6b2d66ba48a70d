"""The router as a Ray actor. It is also where gateways learn which replicas exist.

A gateway creates it and any gateway replaces it, so it needs no clean-up of its own. Replicas'
reports rebuild all that it knows. One actor holds every model's router, since a process for each
would cost an idle model memory.
"""

import asyncio
import hashlib
import os
import time
from contextlib import suppress
from typing import Any

import msgspec

from shoal.cluster.config.model import Config
from shoal.cluster.routing.messages import (
    ChosenReplica,
    Move,
    MoveOffer,
    PlacementRequest,
    ReplicaReport,
    RouterSnapshot,
)
from shoal.cluster.routing.policies import PolicyName
from shoal.cluster.routing.router import Router
from shoal.cluster.status import Role
from shoal.cluster.transport.connections import Endpoint

POLL_S = 5.0
_MEMBER_TTL_S = 30.0
_METRICS_TTL_S = 10.0


class Member(msgspec.Struct, frozen=True):
    """How to reach one replica."""

    replica_id: str
    endpoint: Endpoint
    actor_name: str
    model_key: str = ""
    role: Role = "decode"


def model_key(config: Config) -> str:
    """During a redeploy, streams move only between replicas that have the same key."""
    model = repr((config.model, config.revision, config.block_size, config.listed_as))
    return hashlib.sha256(model.encode()).hexdigest()[:12]


def router_name(application: str) -> str:
    return f"shoal-router-{application}"


class ModelRouter:
    """One model's replicas and their router."""

    def __init__(self, block_size: int, policy: PolicyName) -> None:
        self._router = Router(block_size, policy)
        self._members: dict[str, tuple[Member, float]] = {}
        self._joins = 0
        self._joined = asyncio.Event()

    async def report(self, member: Member, report: ReplicaReport | None) -> bool:
        """A replica that is loading has no report. True asks for its whole prefix cache."""
        if member.replica_id not in self._members:
            self._joins += 1
            self._joined.set()
            self._joined = asyncio.Event()
        self._members[member.replica_id] = (member, time.monotonic())
        return report is not None and self._router.report(report)

    async def members(self, joins_seen: int) -> tuple[int, list[Member]]:
        """Answer as soon as a replica joins, or after `POLL_S`."""
        if joins_seen == self._joins:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._joined.wait(), POLL_S)
        oldest = time.monotonic() - _MEMBER_TTL_S
        self._members = {key: entry for key, entry in self._members.items() if entry[1] > oldest}
        return self._joins, [member for member, _ in self._members.values()]

    async def place(self, requests: list[PlacementRequest]) -> list[ChosenReplica | None]:
        return [self._router.place(request) for request in requests]

    async def rebalance(self, offer: MoveOffer) -> list[Move]:
        return self._router.rebalance(offer)

    async def release(self, booking_ids: list[str]) -> None:
        for booking_id in booking_ids:
            self._router.release(booking_id)

    async def forget(self, replica_id: str) -> None:
        self._members.pop(replica_id, None)
        self._router.forget(replica_id)

    async def snapshot(self) -> tuple[int, RouterSnapshot]:
        return os.getpid(), self._router.snapshot()


class RouterActor:
    def __init__(self) -> None:
        self._models: dict[str, ModelRouter] = {}
        self._metrics: dict[str, tuple[list[Any], float]] = {}

    async def open(self, key: str, block_size: int, policy: PolicyName) -> None:
        if key not in self._models:
            self._models[key] = ModelRouter(block_size, policy)

    async def ask(self, key: str, method: str, *arguments: object) -> Any:
        """Call a method of one model's `ModelRouter`."""
        return await getattr(self._models[key], method)(*arguments)

    async def report(self, member: Member, report: ReplicaReport | None) -> bool:
        """Until a gateway has opened its model, a replica is asked to say everything again."""
        model = self._models.get(member.model_key)
        return model is None or await model.report(member, report)

    async def swap_metrics(self, gateway_id: str, metrics: list[Any]) -> list[Any]:
        """Take one gateway's series and return the others', so that any one can show them all."""
        now = time.monotonic()
        self._metrics = {
            key: entry
            for key, entry in self._metrics.items()
            if key != gateway_id and now - entry[1] < _METRICS_TTL_S
        }
        others = [family for families, _ in self._metrics.values() for family in families]
        self._metrics[gateway_id] = (metrics, now)
        return others
