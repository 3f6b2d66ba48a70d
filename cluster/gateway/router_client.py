"""A gateway's handle on the router actor. No call waits long for it, and none raises."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from shoal.cluster.config.model import Config
from shoal.cluster.on_ray.head import ask_head
from shoal.cluster.on_ray.router_actor import POLL_S, Member, RouterActor, model_key
from shoal.cluster.routing.messages import (
    ChosenReplica,
    Move,
    MoveOffer,
    PlacementRequest,
    RouterSnapshot,
)

logger = logging.getLogger(__name__)

_ANSWER_S = 0.5  # past this, a request is better off placed without the router
_AVOID_S = 2.0  # after that, so that only one batch in a while waits
_STATUS_S = 1.5
_START_S = 60.0
_FROZEN_S = 5.0  # replacing it costs little, and until then no new replica is found


class RouterClient:
    def __init__(self, name: str, config: Config) -> None:
        self._name = name
        self._config = config
        self._key = model_key(config)
        self._actor: Any = None  # None while it is down
        self._avoid_until = 0.0

    async def watch(self, on_members: Callable[[list[Member]], None]) -> None:
        """Pass on the list of replicas, and keep a router running. Never returns."""
        while True:
            try:
                actor = await ask_head(self._find_or_start)
                with suppress(ActorDiedError):
                    await self._poll(actor, on_members)
                logger.warning("the router has died or stopped answering, and is being replaced")
                # A dead actor keeps its name until it is killed, or its handles are collected.
                await ask_head(partial(ray.kill, actor))
            except (RayError, ValueError) as error:  # ValueError: gateways raced for the name
                logger.info("the router is down: %s", error)
            self._actor = None
            await asyncio.sleep(0.2)

    async def place(self, requests: list[PlacementRequest]) -> list[ChosenReplica | None]:
        placed: list[ChosenReplica | None] | None = None
        if time.monotonic() >= self._avoid_until:
            placed = await self._ask(_ANSWER_S, "ask", self._key, "place", requests)
            if placed is None:
                self._avoid_until = time.monotonic() + _AVOID_S
        return placed or [None] * len(requests)

    async def rebalance(self, offer: MoveOffer) -> list[Move]:
        return await self._ask(_ANSWER_S, "ask", self._key, "rebalance", offer) or []

    async def snapshot(self) -> tuple[int, RouterSnapshot] | None:
        answer: tuple[int, RouterSnapshot] | None = await self._ask(
            _STATUS_S, "ask", self._key, "snapshot"
        )
        return answer

    async def swap_metrics(self, gateway_id: str, metrics: list[Any]) -> list[Any]:
        return await self._ask(_STATUS_S, "swap_metrics", gateway_id, metrics) or []

    def release(self, booking_ids: list[str]) -> None:
        if self._actor is not None:
            self._actor.ask.remote(self._key, "release", booking_ids)

    def forget(self, replica_id: str) -> None:
        if self._actor is not None:
            self._actor.ask.remote(self._key, "forget", replica_id)

    def _find_or_start(self) -> Any:
        actor_class: Any = ray.remote(RouterActor)
        return actor_class.options(
            name=self._name,
            get_if_exists=True,
            num_cpus=0,
            enable_task_events=False,
            # It ends with this gateway anyway, and elsewhere it would keep a GPU node from idling.
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        ).remote()

    async def _poll(self, actor: Any, on_members: Callable[[list[Member]], None]) -> None:
        """Return if the actor is frozen. Raise if it is dead."""
        joins, patience_s = -1, _START_S
        actor.open.remote(self._key, self._config.block_size, self._config.routing)
        while True:
            answer = asyncio.wrap_future(actor.ask.remote(self._key, "members", joins).future())
            # Two waits, so that a pause of this process does not count against the router.
            for wait_s in (POLL_S + _STATUS_S, patience_s):
                await asyncio.wait([answer], timeout=wait_s)
                if answer.done():
                    break
                self._actor = None
            else:
                answer.cancel()
                return
            joins, members = answer.result()
            self._actor, patience_s = actor, min(self._config.stall_timeout_s, _FROZEN_S)
            on_members(members)

    async def _ask(self, wait_s: float, method: str, *arguments: object) -> Any:
        if self._actor is not None:
            with suppress(RayError, TimeoutError):
                async with asyncio.timeout(wait_s):
                    return await getattr(self._actor, method).remote(*arguments)
        return None
