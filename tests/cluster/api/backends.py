"""The gateway's own back end, with no Ray, and one replica in this process at the other end.

The replica runs a real engine, or follows a script.
"""

import asyncio
import os
from itertools import chain
from types import SimpleNamespace

from shoal.cluster.catalog import Catalog, Edition
from shoal.cluster.config.model import Config
from shoal.cluster.gateway.backend import ClusterBackend
from shoal.cluster.on_ray.router_actor import Member
from shoal.cluster.replica.host import EngineHost
from shoal.cluster.routing.messages import RouterSnapshot
from shoal.cluster.transport import wire
from shoal.engine.chat.reading.reader import ReplyReader, Thought
from shoal.engine.messages import (
    ChoiceProgress,
    Delta,
    EngineStats,
    Failure,
    ToolCallDelta,
    joined_calls,
)
from shoal.worker.loading.fingerprint import Fingerprint

REPLICA = "replica-0"


class IdleRouter:
    """With one replica there is nothing to choose."""

    async def snapshot(self):
        return os.getpid(), RouterSnapshot("local", 0, {})

    async def rebalance(self, offer):
        return []

    def forget(self, replica_id):
        pass

    def note_arrival(self, attempt_id):
        pass

    def note_change(self):
        pass


class MemoryStore:
    key = "here"

    def __init__(self):
        self.versions = {}

    def read(self):
        return self.versions.get(len(self.versions))

    def write(self, catalog):
        return self.versions.setdefault(catalog.version, catalog) is catalog


class RefusingDesk:
    """It looks nothing up, so a made-up source never reaches a disk or the Hub."""

    def describe(self, snapshot):
        snapshot.catalog_key = MemoryStore.key

    def hear(self, channel, message):
        channel.send(wire.Verdict(message.question, fault="this replica takes no changes"))


class LocalBackend(ClusterBackend):
    """It runs while some fronts use it. `refusal` is raised by `submit`."""

    def __init__(self, config):
        self.store = MemoryStore()
        super().__init__(
            config, IdleRouter(), kill=lambda member: None, notice=print, store=self.store
        )
        self.submitted = []  # every request, in order
        self.drained = []
        self.refusal = None
        self._users = 0

    @property
    def streams(self):
        """The attempts that the replica is running."""
        return [key for key, attempt in self.host._attempts.copy().items() if attempt.in_engine]

    async def attach(self, model):
        self._users += 1
        if self._users > 1:
            return
        self.host = EngineHost("127.0.0.1", IdleRouter(), lambda _: self.drained.append(REPLICA))
        self.host.changes = RefusingDesk()
        loop, fingerprint = self._replica(model)
        ranks = [{"pid": os.getpid(), "device": "cpu", "kv_heads": 3}]
        self.host.open(loop, {"fingerprint": str(fingerprint), "ranks": ranks}, lambda: True)
        self.store.write(Catalog(Edition(None, fingerprint.weights), {}))
        self.open(model.name, model.text_digest, model.form)
        self.fleet.meet([Member(REPLICA, self.host.listener.endpoint, REPLICA)])
        self.start(self._beat())
        await self.loaded.wait()

    async def detach(self):
        self._users -= 1
        if not self._users:
            await self.host.leave(None)
            for task in self._tasks:
                task.cancel()

    async def submit(self, requests, *args):
        if self.refusal:
            raise self.refusal
        self.submitted += requests
        return await super().submit(requests, *args)

    async def _beat(self):
        while True:
            await asyncio.sleep(0.5)
            self.host.heartbeat()


class EngineBackend(LocalBackend):
    def __init__(self, settings):
        from shoal.worker.startup import start_engine

        super().__init__(Config(**settings.model_dump(exclude_unset=True)))
        self.engine = start_engine(settings, lambda events: self.host.on_events(events))

    @property
    def at_rest(self):
        stats = self.engine.loop.stats()
        return self.host.idle and not stats.waiting and stats.free_blocks == stats.total_blocks

    def _replica(self, model):
        return self.engine.loop, self.engine.ranks.fingerprint


class ScriptedBackend(LocalBackend):
    """Every choice says `pieces`, one token each, and then ends with `ending`.

    `ending` is a finish reason, an error, or None to hang.
    """

    def __init__(self, pieces=("Hello", " there"), ending="stop", **settings):
        super().__init__(Config(model="scripted", **settings))
        self.pieces, self.ending = pieces, ending

    def _replica(self, model):
        return ScriptedLoop(self), Fingerprint(model.text_digest, "1", "2")


class ScriptedLoop:
    """Stands in for an `EngineLoop`."""

    error = pages = None
    capacity = SimpleNamespace(max_model_len=2048)

    def __init__(self, script):
        self._script, self._players = script, {}

    def prepare(self, request):
        return request

    def submit(self, request):
        self._players[request.id] = asyncio.create_task(self._play(request))

    def cancel(self, request_id):
        self._players.pop(request_id).cancel()

    def stats(self):
        return EngineStats(total_blocks=0, free_blocks=0, running=0, waiting=0)

    async def _play(self, request):
        pieces, ending, send = self._script.pieces, self._script.ending, self._script.host.on_events
        choices = request.resume or [ChoiceProgress([])] * request.options.num_choices
        for index, progress in enumerate(choices):
            for delta in _deltas(request, index, pieces, ending):
                if delta.position >= len(progress.token_ids) and not progress.finished:
                    send([delta])
                    await asyncio.sleep(0)
        if isinstance(ending, Exception):
            send([Failure(request.id, ending.code, str(ending))])


def _deltas(request, index, pieces, ending):
    """Each piece passes for one token, and a chat's go through the engine's own reader."""
    reader = request.reply_plan and ReplyReader(request.reply_plan)
    steps = chain(((piece, None) for piece in pieces), [("", ending)] * isinstance(ending, str))
    thought = 0
    for position, (text, reason) in enumerate(steps):
        delta = Delta(request.id, index, position, [] if reason else [3], text, reason)
        if reader:
            read = reader.feed(reader.alphabet.signed(text), reason)
            delta.text = "".join(piece for piece in read if type(piece) is str)
            delta.reasoning = "".join(piece for piece in read if type(piece) is Thought)
            delta.tool_calls = joined_calls(p for p in read if isinstance(p, ToolCallDelta))
            delta.reasoning_tokens = thought = thought + bool(delta.reasoning)
            delta.finish_reason = "tool_calls" if reason == "stop" and reader.num_calls else reason
        yield delta


def raising_processor():
    def process(input_ids, scores):
        raise RuntimeError("the plug-in broke")

    return process
