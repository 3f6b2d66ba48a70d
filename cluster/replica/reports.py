"""Keeps the router told of one replica: how to reach it, its load and its cached prefixes."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from shoal.cluster.on_ray.head import ask_head
from shoal.cluster.on_ray.router_actor import Member
from shoal.cluster.routing.reporter import Reportable, Reporter

_SOONEST_S = 0.05
_LATEST_S = 1.0
_LATEST_UNCONTESTED_S = 3.0
_RETRY_S = 0.2


class RouterReports:
    """`contested` is False where there can be only one replica, whose cache nobody asks about."""

    def __init__(self, router_name: str, replica_id: str, *, contested: bool) -> None:
        self.accepting = True
        self._router_name = router_name
        self._replica_id = replica_id
        self._contested = contested
        self._reporter: Reporter | None = None
        self._due = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def follow(self, engine: Reportable) -> None:
        self._reporter = self._reporter or Reporter(self._replica_id, engine)
        self._reporter.follow(engine)
        self._due.set()

    def note_arrival(self, booking_id: str) -> None:
        if self._reporter is not None:
            self._reporter.admit(booking_id)
            self.note_change()

    def note_change(self) -> None:
        """Safe from any thread."""
        if self._contested and not self._due.is_set():
            self._loop.call_soon_threadsafe(self._due.set)

    async def run(self, member: Member) -> None:
        """One report is in flight at a time, so a frozen router makes nothing pile up."""
        router: Any = None
        latest_s = _LATEST_S if self._contested else _LATEST_UNCONTESTED_S
        while True:
            self._due.clear()
            reporter = self._reporter
            report = reporter.next_report(accepting=self.accepting) if reporter else None
            try:
                router = router or await ask_head(lambda: ray.get_actor(self._router_name))
                wants_everything = await router.report.remote(member, report)
            except (RayError, ValueError):  # it has died, or no gateway has started it yet
                router = None
                await asyncio.sleep(_RETRY_S)
                continue
            if wants_everything and reporter is not None:
                reporter.resync()
                self._due.set()
            await asyncio.sleep(_SOONEST_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), latest_s)
