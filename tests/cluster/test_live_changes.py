"""Adapters and weights change under a real server, and a replacement replica has them too."""

import asyncio
import subprocess

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model

from shoal.engine.errors import InvalidRequest, NotFound
from tests.cluster.servers import COMMAND, wait_for
from tests.cluster.traffic import KINDS, Traffic
from tests.models import save_tiny_model

pytestmark = pytest.mark.ray

PROMPT = [1, 70, 71]
SOME = {name: KINDS[name] for name in ("greedy", "sampled", "choices", "guidance")}


def tokens(client, **options):
    return list(client.generate(PROMPT, max_new_tokens=12, **options).choices[0].token_ids)


def oracle(model):
    ids = torch.tensor([PROMPT])
    return model.generate(input_ids=ids, max_new_tokens=12)[0, len(PROMPT) :].tolist()


def pids(server):
    return {rank.pid for replica in server.ready_replicas() for rank in replica.ranks}


async def test_new_weights_and_adapters_reach_every_replica(live_server, tiny_llama, tmp_path):
    server, client = live_server, live_server.client()
    model = save_tiny_model(tmp_path / "new", seed=1)
    expected, processes, updates = oracle(model), pids(server), []
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    (adapted := get_peft_model(model, lora)).save_pretrained(tmp_path / "lora")

    def start_update():
        command = [*COMMAND, "update-weights", "new", "--server", server.grpc_address]
        updates.append(subprocess.Popen(command, cwd=tmp_path))
        wait_for(lambda: len(server.ready_replicas()) == 1, "a replica to start its update")

    try:
        body = {"lora_name": "tuned", "lora_path": str(tmp_path / "lora")}
        server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        async with server.async_client() as streaming:
            kinds = SOME | {"adapted": KINDS["sampled"] | {"model": "tuned"}}
            undisturbed = await Traffic(streaming, tmp_path, 0).run(kinds)
            assert await Traffic(streaming, tmp_path, 0.1).run(kinds, start_update) == undisturbed
        assert await asyncio.to_thread(updates[0].wait, 120) == 0
        assert pids(server) == processes
        assert server.status().weights == str(tmp_path / "new")
        assert tokens(client) == expected
        assert tokens(client, model="tuned") == oracle(adapted) != expected
        assert [replica.adapters for replica in server.ready_replicas()].count(["tuned"]) == 1

        (tmp_path / "lora").rename(tmp_path / "moved")  # the replacements read the node's copy
        for replica in server.ready_replicas():
            psutil.Process(replica.ranks[0].pid).kill()
        assert tokens(client, model="tuned") == oracle(adapted)
        with pytest.raises(InvalidRequest, match="holds an adapter"):
            client.update_weights(str(tmp_path / "moved"))
        client.unload_adapter("tuned")
        with pytest.raises(NotFound):
            tokens(client, model="tuned")
    finally:
        server.http.post("/v1/unload_lora_adapter", json={"lora_name": "tuned"})
        client.update_weights(str(tiny_llama))
        client.close()
