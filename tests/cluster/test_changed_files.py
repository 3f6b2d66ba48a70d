"""A model's folder changes under a running server."""

import shutil

import psutil
import pytest

from shoal.engine.errors import Unavailable
from tests.cluster.servers import Server, wait_for
from tests.cluster.traffic import LONG, Traffic
from tests.models import save_tiny_model

pytestmark = pytest.mark.ray


async def test_new_weights_never_serve_until_a_restart(tiny_llama, tmp_path, check_parity):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    with Server(tmp_path, folder, num_blocks=64) as server:
        [first] = server.ready_replicas()
        reply = server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})
        assert reply.json()["system_fingerprint"] == first.fingerprint

        def replace_and_kill():
            save_tiny_model(folder, seed=1)
            psutil.Process(first.ranks[0].pid).kill()

        async with server.async_client() as client:
            with pytest.RaisesGroup(
                pytest.RaisesExc(Unavailable, match="the weights of .* differ")
            ):
                await Traffic(client, tmp_path, 0.1).run({"greedy": LONG}, replace_and_kill)
        notice = "a replacement could not start: the weights"
        wait_for(lambda: notice in server.errors, "the operator to be told")

        shutil.copy(f"{tiny_llama}/model.safetensors", folder)
        [second] = wait_for(server.ready_replicas, "a replica with the old weights")
        assert second.fingerprint == first.fingerprint
        check_parity(server)
