"""The `Backend` of one engine in this process. There is no other replica to move a request to."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from shoal.cluster.batch.fixed import NoChanges
from shoal.cluster.status import ClusterStatus, RouterStatus
from shoal.engine.errors import NotFound, ShoalError, error_for
from shoal.engine.messages import Delta, Event, Request
from shoal.engine.settings import EngineSettings
from shoal.worker.loading.fingerprint import Fingerprint
from shoal.worker.startup import start_engine

logger = logging.getLogger("shoal")


class DirectStream:
    moves = 0
    history = ()

    def __init__(
        self, requests: dict[str, Request], fingerprint: Fingerprint, release: Callable[[str], None]
    ) -> None:
        """`requests` are by the ids that the engine knows them by."""
        self.fingerprint = fingerprint
        self._requests, self._release = requests, release
        self._unfinished = sum(request.options.num_choices for request in requests.values())
        self._deltas: list[Delta] = []
        self._error: ShoalError | None = None
        self._changed = asyncio.Event()

    def receive(self, event: Event) -> None:
        if isinstance(event, Delta):
            event.request_id = self._requests[event.request_id].id
            self._deltas.append(event)
            self._unfinished -= event.finish_reason is not None
        else:
            self._error = error_for(event.code, event.message)
            self.close()
        self._changed.set()

    def __aiter__(self) -> "DirectStream":
        return self

    async def __anext__(self) -> list[Delta]:
        while not self._deltas:
            if self._error is not None:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        deltas, self._deltas = self._deltas, []
        return deltas

    def close(self) -> None:
        for engine_id in self._requests:
            self._release(engine_id)


class DirectBackend:
    """For replies that are collected whole: it neither resumes requests nor takes deadlines."""

    healthy = True
    queued = 0

    def __init__(self, settings: EngineSettings) -> None:
        self._model = settings.model
        self._streams: dict[str, DirectStream] = {}
        self._ids = map(str, itertools.count())
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._engine = start_engine(settings, self._on_events, progress=logger.info)
        self.changes = NoChanges(
            {n: self._engine.examine_adapter(n, at) for n, at in settings.adapters.items()}
        )
        self.max_model_len = self._engine.loop.capacity.max_model_len

    async def submit(
        self,
        requests: Sequence[Request],
        deadline: float | None = None,
        begun_by: Fingerprint | None = None,
    ) -> DirectStream:
        engine, self._event_loop = self._engine.loop, asyncio.get_running_loop()
        named = {next(self._ids): request for request in requests}
        jobs = await asyncio.to_thread(  # a grammar may take long to compile
            lambda: [engine.prepare(replace(request, id=id_)) for id_, request in named.items()]
        )
        fingerprint = self._engine.ranks.fingerprint.with_adapter(requests[0].adapter)
        stream = DirectStream(named, fingerprint, self._release)
        for job in jobs:
            engine.submit(job)
            self._streams[job.id] = stream
        return stream

    def check(self) -> None:
        if (error := self._engine.loop.error) is not None:
            raise ShoalError(f"the engine failed: {error!s:.300}")

    async def status(self) -> ClusterStatus:
        router = RouterStatus(pid=None, policy="none")
        return ClusterStatus(model=self._model, router=router, replicas=[])

    async def drain_replica(self, replica_id: str) -> None:
        raise NotFound("there are no replicas in process")

    def close(self) -> None:
        self._engine.close()

    def _release(self, engine_id: str) -> None:
        if self._streams.pop(engine_id, None):
            self._engine.loop.cancel(engine_id)

    def _on_events(self, events: list[Event]) -> None:
        """Runs on the engine's thread."""
        assert self._event_loop is not None
        with suppress(RuntimeError):  # the event loop has closed, and nobody is waiting
            self._event_loop.call_soon_threadsafe(self._deliver, events)

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if stream := self._streams.get(event.request_id):
                stream.receive(event)
