"""Serves one engine to any number of gateways. It knows nothing of Ray."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from shoal.cluster.background import Chores, until
from shoal.cluster.status import ReplicaState
from shoal.cluster.transfer.depot import Depot
from shoal.cluster.transport import wire
from shoal.cluster.transport.channel import Channel
from shoal.cluster.transport.explanations import encodable, explain
from shoal.cluster.transport.listener import Listener
from shoal.cluster.turns import SharedThreads
from shoal.engine.cache.journal import CacheChanges
from shoal.engine.errors import ShoalError, Unavailable
from shoal.engine.messages import Delta, EngineStats, Event, Failure, Request

if TYPE_CHECKING:
    from shoal.engine.decoding.tasks import Job
    from shoal.engine.loop import EngineLoop

logger = logging.getLogger(__name__)

_LAST_MESSAGE_S = 1.0
_LOOK_S = 0.02


class _FirstEvent:
    """Stands in for a gateway's channel, for a prompt that another replica has sent."""

    def __init__(self) -> None:
        self.future: asyncio.Future[Event] = asyncio.get_running_loop().create_future()

    def send(self, message: wire.ToGateway) -> None:
        if isinstance(message, wire.Output):
            self.future.get_loop().call_soon_threadsafe(self._settle, message.events[0])

    def _settle(self, event: Event) -> None:
        if not self.future.done():
            self.future.set_result(event)


@dataclass(slots=True)
class _OpenAttempt:
    channel: Channel | _FirstEvent
    admission: asyncio.Task[None] | None = None
    unfinished: int = 0  # choices
    in_engine: bool = False


class LoadWatcher(Protocol):
    def note_arrival(self, attempt_id: str, /) -> None:
        """The engine now counts this request, or never will."""

    def note_change(self) -> None:
        """A request has left. May be called on the engine's thread."""


class ChangeTaker(Protocol):
    def hear(self, channel: Channel, message: wire.Change) -> None: ...

    def describe(self, snapshot: wire.Snapshot) -> None: ...


class EngineHost:
    def __init__(
        self, address: str, watcher: LoadWatcher, on_retire: Callable[[wire.Retire], None]
    ) -> None:
        self.state: ReplicaState = "starting"
        self.reason: str | None = "starting"
        self.departure: wire.Departure | None = None
        self._depot = Depot(self._run_prompt)
        self.listener = Listener(address, self._on_connect, self._depot.serve)
        self.channels: set[Channel] = set()
        self.changes: ChangeTaker | None = None
        self._watcher = watcher
        self._on_retire = on_retire
        self._check: Callable[[], bool] = lambda: True
        self._loop = asyncio.get_running_loop()
        self._engine: EngineLoop | None = None
        self._details: dict[str, Any] = {}
        # The engine's thread removes those that end, so iterate only over a copy.
        self._attempts: dict[str, _OpenAttempt] = {}
        self._admissions = Chores()
        self._needed_by: set[Channel | _FirstEvent] = set()  # of a draining replica
        # A tenant's plain requests keep their order, and never wait behind a grammar or a plug-in.
        self._quick_lane = SharedThreads("shoal-prepare", 1, each=8)
        self._slow_lane = SharedThreads("shoal-compile", 4, each=2)

    @property
    def idle(self) -> bool:
        return not (self._attempts or self._depot.is_giving)

    def stats(self) -> EngineStats:
        assert self._engine is not None
        return self._depot.counted_into(self._engine.stats())

    def cache_changes(self, full: bool = False) -> CacheChanges:
        assert self._engine is not None
        return self._engine.cache_changes(full)

    def open(
        self, engine: "EngineLoop", details: dict[str, Any], check: Callable[[], bool]
    ) -> None:
        """`check` says whether the engine is sound. If it is not, `leave` is called soon."""
        self._engine, self._details, self._check = engine, details, check
        self._depot.open(engine)
        self.announce("ready")

    def announce(self, state: ReplicaState, reason: str | None = None) -> None:
        self.state, self.reason = state, reason
        self.heartbeat()

    def heartbeat(self) -> None:
        self._broadcast(self._snapshot())

    async def hand_over(self, reason: str, run_on_s: float, hurry_s: float) -> None:
        """Drain, and return once the gateways have moved every stream and its KV, or time is up."""
        self._needed_by |= {attempt.channel for attempt in self._attempts.copy().values()}
        stages: dict[wire.Departure, float] = {"patient": run_on_s, "hurried": hurry_s}
        for departure, limit_s in stages.items():
            self.departure = departure
            self.announce("draining", reason)
            if await until(self._is_spare, limit_s, look_s=_LOOK_S):
                return

    def _is_spare(self) -> bool:
        return self.idle and self._needed_by.isdisjoint(self.channels)

    async def leave(self, fault: str | None, *, will_recur: bool = False) -> None:
        """Hand every request back, and wait until the gateways have heard."""
        self.listener.close()
        self._attempts.clear()
        self._admissions.cancel()
        self._depot.close()
        self._broadcast(wire.Leaving(fault, will_recur))
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_MESSAGE_S):
                for channel in list(self.channels):
                    await channel.closed.wait()

    def on_events(self, events: list[Event]) -> None:
        """Runs on the engine's thread: one message to each gateway that has output."""
        outputs: dict[Channel | _FirstEvent, list[Event]] = {}
        for event in events:
            attempt = self._attempts.get(event.request_id)
            if attempt is None:
                continue
            if isinstance(event, Delta):
                attempt.unfinished -= event.finish_reason is not None
            elif event.code == Unavailable.code and self._engine and self._engine.error:
                self._loop.call_soon_threadsafe(self._check)
                continue  # leaving will move the request
            else:
                event.message, attempt.unfinished = encodable(event.message), 0
            outputs.setdefault(attempt.channel, []).append(event)
            if not attempt.unfinished:
                self._attempts.pop(event.request_id, None)
                self._watcher.note_change()
        for channel, output in outputs.items():
            channel.send(wire.Output(output))

    def _on_connect(self, channel: Channel) -> None:
        self.channels.add(channel)
        channel.receive(
            wire.ToReplica,
            lambda message: self._handle(channel, message),
            lambda: self._on_disconnect(channel),
        )
        channel.send(self._snapshot())

    def _on_disconnect(self, channel: Channel) -> None:
        self.channels.discard(channel)
        for attempt_id, attempt in self._attempts.copy().items():
            if attempt.channel is channel:
                self._cancel(attempt_id)

    def _handle(self, channel: Channel, message: wire.ToReplica) -> None:
        match message:
            case wire.Submit() if not self._check():
                pass  # leaving will move it, and it cannot have been the cause
            case wire.Submit():
                self._start(channel, message)
            case wire.Prefetch():
                self._depot.prefetch(channel, message)
            case wire.Warm():
                self._depot.warm(message)
            case wire.LetGo():
                self._needed_by.discard(channel)
            case wire.Cancel():
                self._cancel(message.attempt_id)
            case wire.Probe():
                self._check()
                channel.send(self._snapshot(answers_probe=True))
            case wire.Retire():
                self._on_retire(message)
            case _ if self.changes:
                self.changes.hear(channel, message)

    @contextmanager
    def _run_prompt(self, message: wire.Submit) -> Iterator[asyncio.Future[Event]]:
        if self.state != "ready":
            raise Unavailable("this replica takes no new prompts")
        self._start(first := _FirstEvent(), message)
        try:
            yield first.future
        finally:
            self._cancel(message.attempt_id)

    def _start(self, channel: Channel | _FirstEvent, message: wire.Submit) -> None:
        attempt = self._attempts[message.attempt_id] = _OpenAttempt(channel)
        attempt.admission = self._admissions.start(self._admit(message, attempt))
        attempt.admission.add_done_callback(
            lambda _: self._watcher.note_arrival(message.attempt_id)
        )

    async def _admit(self, message: wire.Submit, attempt: _OpenAttempt) -> None:
        attempt_id, engine = message.attempt_id, self._engine
        assert engine is not None  # gateways send requests only to a replica that was ready

        def prepare(request: Request) -> Any:
            return engine.prepare(request) if attempt_id in self._attempts else None

        try:
            request = message.request()
            lane = self._slow_lane if request.is_slow_to_prepare else self._quick_lane
            job = await lane.run(request.share.name, lambda: prepare(request))
            if attempt_id in self._attempts:
                finished = sum(choice.finished for choice in request.resume or ())
                attempt.unfinished = request.options.num_choices - finished
                attempt.channel.send(wire.Accepted(attempt_id))
                if message.fetch:
                    await self._fetch(job, request, message.fetch, attempt)
                attempt.in_engine = True
                engine.submit(job)
        except ShoalError as error:
            self.on_events([Failure(attempt_id, error.code, str(error))])
        except Exception as error:
            logger.exception("a request could not be prepared")
            self.on_events([Failure(attempt_id, ShoalError.code, explain(error))])

    async def _fetch(
        self, job: "Job", request: Request, order: wire.FetchOrder, attempt: _OpenAttempt
    ) -> None:
        haul = await self._depot.fetch_for(request, order)
        attempt.channel.send(wire.Fetched(request.id, haul.tokens))
        job.created_at = time.monotonic()  # more replicas like this one would not have helped
        if haul.cached_tokens is not None:  # what was computed elsewhere is no cache hit
            job.ticket.cached_tokens = min(haul.cached_tokens, job.ticket.prompt_len)

    def _cancel(self, attempt_id: str) -> None:
        self._depot.cancel(attempt_id)
        if (attempt := self._attempts.pop(attempt_id, None)) is None:
            return
        if attempt.in_engine and self._engine is not None:
            self._engine.cancel(attempt_id)
        elif attempt.unfinished and attempt.admission:  # it is fetching
            attempt.admission.cancel()

    def _snapshot(self, *, answers_probe: bool = False) -> wire.Snapshot:
        snapshot = wire.Snapshot(self.state, self.reason, answers_probe=answers_probe)
        if self._engine is not None:
            snapshot.stats, snapshot.details = self.stats(), self._details
            snapshot.pages_key, snapshot.departure = self._depot.key, self.departure
            snapshot.max_model_len = self._engine.capacity.max_model_len
        if self.changes:
            self.changes.describe(snapshot)
        return snapshot

    def _broadcast(self, message: wire.ToGateway) -> None:
        for channel in self.channels:
            channel.send(message)
