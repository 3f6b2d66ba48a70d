"""Backends with no Ray: one over a real engine in this process, and one that follows a script."""

import asyncio
import os
import time

from shoal.cluster.status import ClusterStatus, RankStatus, ReplicaStatus, RouterStatus
from shoal.engine.errors import DeadlineExceeded, NotFound, error_for
from shoal.engine.messages import ChoiceProgress, Delta, Failure
from shoal.worker.loading.fingerprint import Fingerprint

REPLICA = "replica-0"


class QueueStream:
    moves = 0

    def __init__(self, requests, deadline, on_close, fingerprint):
        self.fingerprint = fingerprint
        self.events = asyncio.Queue()
        self.close = on_close
        self._deadline = deadline
        self._unfinished = sum(
            request.options.num_choices - sum(choice.finished for choice in request.resume or ())
            for request in requests
        )

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._unfinished:
            raise StopAsyncIteration
        try:
            async with asyncio.timeout(self._deadline and self._deadline - time.monotonic()):
                events = [await self.events.get()]
        except TimeoutError:
            raise DeadlineExceeded("the deadline passed") from None
        while not self.events.empty():
            events.append(self.events.get_nowait())
        for event in events:
            if isinstance(event, Failure):
                raise error_for(event.code, event.message)
            self._unfinished -= event.finish_reason is not None
        return events


class LocalBackend:
    healthy = True
    max_model_len = 2048
    queued = 0
    fingerprint = Fingerprint("0", "1", "2")

    def __init__(self):
        self.submitted = []  # every request, in order
        self.streams = {}  # the open ones, by request id
        self.drained = []

    async def status(self):
        router = RouterStatus(pid=os.getpid(), policy="local")
        replica = ReplicaStatus(id=REPLICA, state="ready", **self._figures())
        return ClusterStatus(
            model="local", router=router, replicas=[replica], max_model_len=self.max_model_len
        )

    async def drain_replica(self, replica_id):
        if replica_id != REPLICA:
            raise NotFound("there is no such replica")
        self.drained.append(replica_id)

    def _figures(self):
        return {"ranks": [RankStatus(pid=os.getpid(), device="cpu", kv_heads=3)]}

    def _open(self, requests, deadline, cancel):
        def close():
            for request in requests:
                if self.streams.pop(request.id, None):
                    cancel(request.id)

        stream = QueueStream(requests, deadline, close, self.fingerprint)
        self.streams |= {request.id: stream for request in requests}
        self.submitted += requests
        return stream


class EngineBackend(LocalBackend):
    def __init__(self, settings):
        from shoal.worker.startup import start_engine

        super().__init__()
        self.engine = start_engine(settings, self._on_events)
        self.fingerprint = self.engine.ranks.fingerprint
        self.max_model_len = self.engine.loop.capacity.max_model_len

    async def submit(self, requests, deadline=None, begun_by=None):
        self._loop, engine = asyncio.get_running_loop(), self.engine.loop
        jobs = await asyncio.to_thread(lambda: [engine.prepare(request) for request in requests])
        stream = self._open(requests, deadline, engine.cancel)
        for job in jobs:
            engine.submit(job)
        return stream

    @property
    def at_rest(self):
        stats = self.engine.loop.stats()
        return not (self.streams or stats.waiting) and stats.free_blocks == stats.total_blocks

    def _figures(self):
        stats = self.engine.loop.stats()
        shared = ReplicaStatus.model_fields.keys() & set(stats.__struct_fields__)
        return super()._figures() | {name: getattr(stats, name) for name in shared}

    def _on_events(self, events):
        def deliver():
            for event in events:
                if stream := self.streams.get(event.request_id):
                    stream.events.put_nowait(event)

        self._loop.call_soon_threadsafe(deliver)


class ScriptedBackend(LocalBackend):
    """Every choice says `pieces`, one token each, and then ends with `ending`.

    `ending` is a finish reason, an error, or None to hang. `refusal` is raised by `submit`.
    """

    def __init__(self, pieces=("Hello", " there"), ending="stop"):
        super().__init__()
        self.pieces, self.ending, self.refusal = pieces, ending, None
        self._players = {}

    async def submit(self, requests, deadline=None, begun_by=None):
        if self.refusal:
            raise self.refusal
        stream = self._open(requests, deadline, lambda key: self._players.pop(key).cancel())
        for request in requests:
            self._players[request.id] = asyncio.create_task(self._play(request, stream.events))
        return stream

    async def _play(self, request, events):
        choices = request.resume or [ChoiceProgress([])] * request.options.num_choices
        for index, progress in enumerate(choices):
            start = len(progress.token_ids)
            owed = "".join(self.pieces[:start])[progress.text_offset :]
            for position, piece in enumerate(self.pieces[start:], start):
                events.put_nowait(Delta(request.id, index, position, [3], owed + piece))
                owed = ""
                await asyncio.sleep(0)
            if isinstance(self.ending, str) and not progress.finished:
                events.put_nowait(Delta(request.id, index, len(self.pieces), [], owed, self.ending))
        if isinstance(self.ending, Exception):
            await asyncio.sleep(0.01)  # so that the text is read first
            events.put_nowait(Failure(request.id, self.ending.code, str(self.ending)))


def raising_processor():
    def process(input_ids, scores):
        raise RuntimeError("the plug-in broke")

    return process
