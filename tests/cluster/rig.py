"""A gateway's dispatcher and real engines over real sockets, with no Ray in between."""

import asyncio

from shoal.cluster.config.model import Config
from shoal.cluster.gateway.dispatcher import Dispatcher
from shoal.cluster.on_ray.router_actor import Member
from shoal.cluster.replica.host import EngineHost
from shoal.cluster.replica.reports import RouterReports
from shoal.cluster.transport import wire
from shoal.cluster.transport.listener import Listener
from shoal.engine.messages import Request
from shoal.engine.options.model import Options
from shoal.worker.startup import start_engine
from tests.cluster.traffic import until


class RouterDown:
    async def place(self, requests):
        return [None] * len(requests)

    def release(self, booking_ids):
        raise AssertionError("nothing was booked")

    def forget(self, replica_id):
        pass


class Rig:
    def __init__(self, cleanup, router=None, **settings):
        self._cleanup = cleanup
        self.config = Config(**{"threads": 1, "num_blocks": 512} | settings)
        self.engines = {}
        self.killed = []
        self.router = router or RouterDown()
        self.gateway = Dispatcher(self.config, self.router, self.killed.append, lambda _: None)
        for chore in (self.gateway.run(), self.gateway.fleet.watch()):
            cleanup.callback(asyncio.create_task(chore).cancel)

    async def add_replica(self, name, role="decode", **changes):
        host = EngineHost("127.0.0.1", RouterReports("", name, contested=False), print)
        engine = self.engines[name] = start_engine(
            self.config.engine_settings().model_copy(update=changes), host.on_events
        )
        self._cleanup.callback(engine.close)
        self._cleanup.callback(host.listener.close)
        host.open(engine.loop, {"fingerprint": str(engine.ranks.fingerprint)}, lambda: True)
        await self._meet(name, host.listener.endpoint, role)
        link = self.gateway.fleet.links[name]
        await link.refresh()  # which follows any order to warm itself
        await until(lambda: link.probe_answered.is_set() and not host._depot._chores)
        return host, engine.loop

    async def add_puppet(self, name):
        """A replica that the test plays: its channel, and the messages that it has had."""
        channels, inbox = [], []

        def welcome(channel):
            channel.receive(wire.ToReplica, inbox.append, lambda: None)
            channel.send(wire.Snapshot("ready"))
            channels.append(channel)
            self._cleanup.callback(channel.close)

        listener = Listener("127.0.0.1", welcome)
        await self._meet(name, listener.endpoint)
        listener.close()
        return channels[0], inbox

    async def _meet(self, name, endpoint, role="decode"):
        self.gateway.fleet.meet([Member(name, endpoint, name, role=role)])
        await until(lambda: (link := self.gateway.fleet.links.get(name)) and link.ready)


def request(name="r", prompt=(5, 6), **options):
    options = {"max_new_tokens": 8, "do_sample": True, "seed": 1} | options
    return Request(name, list(prompt), Options(**options))


async def read(opened):
    try:
        return [delta async for deltas in opened for delta in deltas]
    finally:
        opened.close()


def content(deltas):
    by_choice = sorted(deltas, key=lambda delta: delta.choice)
    return [(d.choice, d.position, d.token_ids, d.text, d.finish_reason) for d in by_choice]
