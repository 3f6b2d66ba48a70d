"""New weights through two gateways and real engines, with no Ray in between."""

import asyncio
import gc
import shutil
from contextlib import ExitStack

import pytest

from shoal.cluster.config.model import Config
from shoal.cluster.gateway import stream
from shoal.cluster.gateway.backend import ClusterBackend
from shoal.cluster.on_ray.router_actor import Member
from shoal.cluster.replica.changes import ChangeDesk, listed_version, open_as_listed
from shoal.cluster.replica.host import EngineHost
from shoal.engine.errors import InvalidRequest, SetupError, Unavailable
from shoal.engine.messages import Request
from shoal.engine.options.model import Options
from shoal.engine.prompt_forms import CONTINUED
from shoal.worker.startup import start_engine
from tests.cluster import plugins
from tests.cluster.api.backends import IdleRouter, MemoryStore
from tests.cluster.traffic import until
from tests.models import save_tiny_model


class Router(IdleRouter):
    async def place(self, requests):
        return [None] * len(requests)


class Cluster:
    def __init__(self, cleanup, folder, model):
        settings = {"threads": 1, "num_blocks": 512, "logits_processors": plugins.REGISTERED}
        self.config = Config(model=str(model), gateways=2, **settings)
        self.store, self.hosts, self.brake = MemoryStore(), {}, folder / "brake"
        self.gateways = [
            ClusterBackend(self.config, Router(), print, print, self.store) for _ in range(2)
        ]
        self._cleanup = cleanup
        for gateway in self.gateways:
            gateway.start()
            cleanup.callback(lambda tasks=gateway._tasks: [task.cancel() for task in tasks])

    async def add(self, name):
        host = self.hosts[name] = EngineHost("127.0.0.1", Router(), print)
        settings = self.config.engine_settings()
        checkpoint = open_as_listed(settings, self.store.read())
        engine = start_engine(settings, host.on_events, checkpoint=checkpoint)
        self._cleanup.callback(engine.close)
        self._cleanup.callback(host.listener.close)

        def serve():
            host.open(engine.loop, {"fingerprint": str(engine.ranks.fingerprint)}, lambda: True)

        version = listed_version(self.store, engine, {})
        host.changes = ChangeDesk(host, engine, self.store.key, version, serve, pytest.fail)
        serve()
        for gateway in self.gateways:
            gateway.open("tiny", checkpoint.digests[0], CONTINUED)
            gateway.fleet.meet([Member(name, host.listener.endpoint, name)])
        await until(lambda: all(name in g.fleet.links and g.healthy for g in self.gateways))
        return engine

    async def open(self, gateway=0):
        slowly = [{"name": "brake", "args": {"flag": str(self.brake), "seconds": 0.05}}]
        options = {"max_new_tokens": 400, "ignore_eos": True, "logits_processors": slowly}
        request = Request("r", [5, 6, 7], Options.parse(options))
        return await self.gateways[gateway].submit([request])

    async def answer(self, gateway=0):
        return await read(await self.open(gateway))

    def update(self, folder):
        return asyncio.create_task(self.gateways[0].changes.update_weights(str(folder)))

    def updating(self):
        return [name for name, host in self.hosts.items() if host.state == "updating"]


async def read(opened):
    tokens = [token async for deltas in opened for delta in deltas for token in delta.token_ids]
    opened.close()
    return tokens, opened.fingerprint


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("new"), seed=1)
    return folder


@pytest.fixture
async def cluster(tiny_llama, tmp_path):
    with ExitStack() as cleanup:
        cleanup.callback(gc.unfreeze)
        yield Cluster(cleanup, tmp_path, tiny_llama)


async def test_requests_through_an_update_have_the_answer_of_their_fingerprint(cluster, new):
    for name in "ab":
        await cluster.add(name)
    before, update, answers = await cluster.answer(), cluster.update(new), []

    async def keep_asking(gateway):
        while not update.done():
            answers.append(await cluster.answer(gateway))
            assert len(cluster.updating()) <= 1

    await asyncio.gather(*map(keep_asking, (0, 0, 1, 1)))
    after = await cluster.answer(1)
    assert after[1].weights == update.result().digest
    assert after[0] != before[0]
    assert before in answers
    assert all(answer in (before, after) for answer in answers)
    assert (await cluster.add("late")).ranks.fingerprint == after[1]


async def test_a_lone_replica_waits_for_a_slow_reader_at_another_gateway(cluster, new, monkeypatch):
    engine = await cluster.add("a")
    before = await cluster.answer()
    monkeypatch.setattr(stream, "MAX_UNREAD", 5)
    monkeypatch.setattr(stream, "SLOW_AFTER_S", 0)
    slow = await cluster.open(1)
    await until(lambda: slow._parked)
    monkeypatch.undo()
    update = cluster.update(new)
    await until(lambda: cluster.gateways[0].fleet.links["a"].is_released)
    waiting = asyncio.create_task(cluster.answer(1))
    await until(lambda: cluster.gateways[1].queued)
    with pytest.raises(Unavailable, match="still under way"):
        await cluster.update(cluster.config.model)
    assert engine.ranks.fingerprint == before[1]
    assert await read(slow) == before
    assert (await waiting)[1].weights == (await update).digest


async def test_a_stream_outlives_the_last_replica_that_had_its_weights(cluster, new):
    await cluster.add("b")
    before = await cluster.answer()
    cluster.brake.touch()
    held = await cluster.open(1)
    await cluster.add("a")
    update = cluster.update(new)
    await until(lambda: cluster.updating() == ["b"])
    await cluster.hosts.pop("b").leave("it broke")
    cluster.brake.unlink()
    assert (await cluster.answer(1))[1] != before[1]
    assert not update.done()
    replacement = await cluster.add("c")
    assert await read(held) == before
    assert (await update).digest == replacement.ranks.fingerprint.weights


async def test_an_update_that_one_replica_cannot_take_is_undone(cluster, new, tmp_path):
    first = await cluster.add("b")
    before = await cluster.answer()
    with pytest.raises(InvalidRequest, match="not a folder"):
        await cluster.update(tmp_path / "none")
    cluster.brake.touch()
    held = await cluster.open()
    second = await cluster.add("a")
    update = cluster.update(shutil.copytree(new, tmp_path / "new"))
    await until(lambda: cluster.updating() == ["b"])
    assert second.ranks.fingerprint != before[1]
    shutil.rmtree(tmp_path / "new")
    cluster.brake.unlink()
    with pytest.raises(SetupError, match=r"given up.*replica b"):
        await update
    assert await read(held) == before
    await until(lambda: first.ranks.fingerprint == second.ranks.fingerprint == before[1])
    await until(lambda: not cluster.updating())
    assert await cluster.answer() == before


async def test_two_calls_may_ask_for_the_same_weights_from_two_folders(cluster, new, tmp_path):
    await cluster.add("a")
    cluster.brake.touch()
    held, copy = await cluster.open(), shutil.copytree(new, tmp_path / "copy")
    first = cluster.update(new)
    await until(cluster.updating)
    second = cluster.update(copy)
    await until(lambda: cluster.store.read().incoming.source == str(copy))
    held.close()
    assert (await first).digest == (await second).digest
