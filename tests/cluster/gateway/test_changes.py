"""Calls to a config's adapter, while no replica has read it yet."""

import asyncio
import time

import pytest

from shoal.cluster.config.model import Config
from shoal.cluster.gateway.backend import ClusterBackend
from shoal.engine.errors import DeadlineExceeded, Overloaded
from shoal.engine.messages import Request
from shoal.engine.options.model import Options
from tests.cluster.api.backends import IdleRouter, MemoryStore


async def test_they_keep_to_their_deadline_and_to_the_queue_s_length():
    config = Config(model="tiny", adapters={"pirate": "somewhere"}, max_queued=2)
    backend = ClusterBackend(config, IdleRouter(), print, print, MemoryStore())
    call = [Request("id", [1], Options(), adapter=backend.changes.adapters["pirate"])]
    with pytest.raises(DeadlineExceeded):
        await backend.submit(call, deadline=time.monotonic())

    waiting = [asyncio.create_task(backend.submit(call)) for _ in range(2)]
    await asyncio.sleep(0)
    with pytest.raises(Overloaded, match="max_queued is 2"):
        await backend.submit(call)
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    assert backend.changes.num_waiting == 0
