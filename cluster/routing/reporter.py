"""A replica's side of the conversation with the router."""

from typing import Protocol

from shoal.cluster.routing.messages import ReplicaReport
from shoal.engine.cache.journal import CacheChanges
from shoal.engine.messages import EngineStats


class Reportable(Protocol):
    def stats(self) -> EngineStats: ...

    def cache_changes(self, full: bool = False) -> CacheChanges: ...


class Reporter:
    """Numbers one replica's reports. A lost report needs no retry: the router sees the gap."""

    def __init__(self, replica_id: str, engine: Reportable) -> None:
        self._replica_id = replica_id
        self._engine = engine
        self._sequence = 0
        self._admitted: list[str] = []
        self._send_full = True

    def follow(self, engine: Reportable) -> None:
        """Go on with another engine, which has a cache of its own."""
        self._engine = engine
        self.resync()

    def admit(self, booking_id: str) -> None:
        """Call once the engine has a booked request, or has refused it."""
        self._admitted.append(booking_id)

    def resync(self) -> None:
        """Send the whole prefix cache next time. Call when `Router.report` returns True."""
        self._send_full = True

    def next_report(self, *, accepting: bool = True) -> ReplicaReport:
        admitted, self._admitted = self._admitted, []
        full, self._send_full = self._send_full, False
        changes = self._engine.cache_changes(full)
        self._sequence += 1
        return ReplicaReport(
            replica_id=self._replica_id,
            sequence=self._sequence,
            stats=self._engine.stats(),
            admitted=admitted,
            added=changes.added,
            removed=changes.removed,
            on_disk=changes.on_disk,
            full=full,
            accepting=accepting,
        )
