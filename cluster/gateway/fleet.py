"""A gateway's connections to the replicas, and the watch that it keeps on them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import msgspec

from shoal.cluster.gateway.stream import TrackedRequest
from shoal.cluster.on_ray.router_actor import Member
from shoal.cluster.status import ReplicaStatus
from shoal.cluster.transport import wire
from shoal.cluster.transport.channel import Channel
from shoal.engine.messages import Event
from shoal.worker.loading.fingerprint import Fingerprint

_PROBE_S = 0.5
_QUIET_S = 3.0  # after which a fetch from it would probably only wait
_LOADING_SILENCE_S = 600.0  # imports and checkpoint reads can hold the interpreter for long


class ReplicaLink:
    """The connection to one replica, and the requests that this gateway has there."""

    def __init__(self, member: Member, channel: Channel) -> None:
        self.id = member.replica_id
        self.member = member
        self.decodes = member.role == "decode"
        self.channel = channel
        self.requests: dict[str, TrackedRequest] = {}  # by attempt id
        self.snapshot = wire.Snapshot("starting", "connecting")
        self.has_answered = False
        self.silent_s = 0.0
        self.fault: str | None = "its process or its node was lost"  # unless it says otherwise
        self.fault_will_recur = False
        self.fingerprint: Fingerprint | None = None
        self.probe_answered = asyncio.Event()
        self.questions: dict[int, asyncio.Future[wire.Verdict | None]] = {}
        self.is_outdated = False  # whether it started with weights that have been replaced
        self.is_released = False  # whether this gateway has let it give up its weights
        self.is_let_go = False  # or has told it, as it drains, that it may leave

    @property
    def ready(self) -> bool:
        return self.snapshot.state == "ready" and not self.channel.closed.is_set()

    @property
    def is_updating(self) -> bool:
        return self.snapshot.state == "updating" and not self.channel.closed.is_set()

    @property
    def is_finishing(self) -> bool:
        """It waits to take new weights, and meanwhile serves the streams that need the old."""
        return self.is_updating and not self.is_released

    @property
    def has_weights(self) -> bool:
        return self.ready or self.is_finishing

    @property
    def is_leaving(self) -> bool:
        """Whether its streams should go on elsewhere."""
        return self.is_finishing or (self.snapshot.departure is not None and not self.is_let_go)

    def can_give(self, taker: "ReplicaLink") -> bool:
        """Whether it is there to be asked, and its KV would mean the same to the other."""
        is_there = (self.ready or self.is_leaving) and self.silent_s < _QUIET_S
        key = self.snapshot.pages_key
        return is_there and key is not None and key == taker.snapshot.pages_key

    def release(self) -> None:
        self.is_released = True
        self.channel.send(wire.Release())

    async def ask(self, examine: wire.Examine) -> wire.Verdict | None:
        """None if the replica is lost first."""
        self.questions[examine.question] = asyncio.get_running_loop().create_future()
        try:
            self.channel.send(examine)
            return await self.questions[examine.question]
        finally:
            del self.questions[examine.question]

    def answer(self, question: int, verdict: wire.Verdict | None) -> None:
        if (waiting := self.questions.get(question)) and not waiting.done():
            waiting.set_result(verdict)

    def status(self) -> ReplicaStatus:
        snapshot = self.snapshot
        own = {"id": self.id, "role": self.member.role}
        state = {"state": snapshot.state, "reason": snapshot.reason}
        counts = msgspec.structs.asdict(snapshot.stats)
        return ReplicaStatus.model_validate(counts | snapshot.details | own | state)

    async def refresh(self) -> None:
        self.probe_answered.clear()
        self.channel.send(wire.Probe())
        with suppress(TimeoutError):
            await asyncio.wait_for(self.probe_answered.wait(), _PROBE_S)


class FleetObserver(Protocol):
    def on_accepted(self, link: ReplicaLink, attempt_id: str) -> None: ...

    def on_fetched(self, link: ReplicaLink, fetched: wire.Fetched) -> None: ...

    def on_output(self, link: ReplicaLink, events: list[Event]) -> None: ...

    def on_draining(self, link: ReplicaLink) -> None: ...

    def on_usable(self, link: ReplicaLink) -> None: ...

    def on_lost(self, link: ReplicaLink) -> None: ...


class Fleet:
    def __init__(
        self, observer: FleetObserver, stall_timeout_s: float, kill: Callable[[Member], None]
    ) -> None:
        self.links: dict[str, ReplicaLink] = {}
        # Replicas with another tokenizer or config are a newer or an older gateway's.
        self.text_digest: str | None = None  # None takes any
        self._observer = observer
        self._stall_timeout_s = stall_timeout_s
        self._kill = kill
        self._connecting: dict[str, asyncio.Task[None]] = {}

    def ready(self) -> list[ReplicaLink]:
        return [link for link in self.usable() if link.ready]

    def usable(self) -> list[ReplicaLink]:
        """Those that are ready, and those that still take streams which have begun."""
        return [
            link
            for link in self.links.values()
            if link.decodes
            and link.has_weights
            and self.text_digest in (None, link.fingerprint and link.fingerprint.text)
        ]

    def prefillers(self) -> list[ReplicaLink]:
        return [link for link in self.links.values() if link.ready and not link.decodes]

    def meet(self, members: list[Member]) -> None:
        """Connect to those that are new. A link ends only when its own connection does."""
        for member in members:
            if member.replica_id not in self.links and member.replica_id not in self._connecting:
                self._connecting[member.replica_id] = asyncio.create_task(self._connect(member))

    async def watch(self) -> None:
        """Give up replicas that have gone silent, and have them killed. Never returns."""
        tick_s = wire.heartbeat_s(self._stall_timeout_s)
        while True:
            await asyncio.sleep(tick_s)
            for link in list(self.links.values()):
                # Ticks are counted, not time, so a pause of this process condemns no replica.
                link.silent_s += tick_s
                is_loading = link.snapshot.state == "starting" or link.is_released
                limit_s = max(self._stall_timeout_s, _LOADING_SILENCE_S * is_loading)
                if link.silent_s > limit_s:
                    link.fault = f"it was silent for {limit_s:g} s (stall_timeout_s)"
                    link.channel.close()
                    self._kill(link.member)

    async def _connect(self, member: Member) -> None:
        try:
            link = ReplicaLink(member, await Channel.connect(member.endpoint))
        except OSError:
            return  # if it lives, the router will list it again
        finally:
            del self._connecting[member.replica_id]
        self.links[link.id] = link
        link.channel.receive(
            wire.ToGateway, lambda message: self._handle(link, message), lambda: self._lose(link)
        )

    def _handle(self, link: ReplicaLink, message: wire.ToGateway) -> None:
        link.silent_s = 0.0
        match message:
            case wire.Output():
                self._observer.on_output(link, message.events)
            case wire.Accepted():
                self._observer.on_accepted(link, message.attempt_id)
            case wire.Fetched():
                self._observer.on_fetched(link, message)
            case wire.Snapshot():
                self._take_snapshot(link, message)
            case wire.Verdict():
                link.answer(message.question, message)
            case wire.Leaving():
                link.fault, link.fault_will_recur = message.fault, message.will_recur
                link.channel.close()

    def _take_snapshot(self, link: ReplicaLink, snapshot: wire.Snapshot) -> None:
        state_before, link.snapshot, link.has_answered = link.snapshot.state, snapshot, True
        if snapshot.answers_probe:
            link.probe_answered.set()
        if snapshot.state != state_before and snapshot.state in ("ready", "updating"):
            link.is_released = snapshot.is_loading  # this gateway may have come since
            link.fingerprint = Fingerprint.parse(snapshot.details.get("fingerprint", ""))
            self._observer.on_usable(link)
        elif snapshot.departure:
            self._observer.on_draining(link)

    def _lose(self, link: ReplicaLink) -> None:
        del self.links[link.id]
        link.probe_answered.set()
        for question in link.questions:
            link.answer(question, None)
        if link.has_answered:
            self._observer.on_lost(link)
