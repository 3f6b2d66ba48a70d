"""A Ray cluster of several nodes on loopback. Its GPUs are logical: Ray assigns them, CPUs work."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from shoal.cluster.server.embedded import EmbeddedNode, private_ray_environment
from tests.cluster import plugins
from tests.cluster.collector import attributes, collecting
from tests.cluster.servers import ENVIRONMENT, Endpoints, Server, is_gone, wait_for
from tests.cluster.traffic import KINDS, LONG, Traffic, async_http

pytestmark = pytest.mark.ray

CPUS_THAT_HOLD_GPUS = {"device": "cpu", "rank_resources": {"GPU": 1}}
DEPLOY = """
import json, sys, ray
from ray import serve
from shoal.cluster.app import GRPC_SERVICER_FUNCTIONS, build_app

address, args = sys.argv[1], json.loads(sys.argv[2])
ray.init(address=address, log_to_driver=False)
serve.start(
    proxy_location="HeadOnly",
    http_options={"host": "127.0.0.1", "port": args["port"]},
    grpc_options={"port": args["grpc_port"], "grpc_servicer_functions": GRPC_SERVICER_FUNCTIONS},
)
serve.run(build_app(args))
"""
DELETE = """
import sys, ray
from ray import serve

ray.init(address=sys.argv[1], log_to_driver=False)
serve.delete("default")
"""


class Nodes:
    """A head with no CPUs, as under KubeRay, and whatever nodes a test adds."""

    def __init__(self, cleanup):
        self.environment = (
            private_ray_environment()
            | ENVIRONMENT
            | {"CUDA_VISIBLE_DEVICES": "4,6,7", "no_proxy": "127.0.0.1"}
        )
        self._cleanup = cleanup
        self.address = None
        self.address = self.add(num_cpus=0, num_gpus=0).address

    def add(self, **resources):
        node = EmbeddedNode(self.environment, self.address, **resources)
        self._cleanup.callback(node.stop)
        node.address = node.wait_for_address()
        return node


@pytest.fixture
def nodes():
    with ExitStack() as cleanup:
        yield Nodes(cleanup)


@pytest.fixture
def collector():
    with collecting() as collector:
        yield collector


async def test_a_replica_spans_two_nodes_and_outlives_one(
    nodes, tiny_llama, tmp_path, check_parity, collector
):
    workers = [nodes.add(num_cpus=1, num_gpus=2) for _ in range(2)]
    (tmp_path / "auto").mkdir()
    auto = Server(tmp_path / "auto", tiny_llama, nodes.environment, ray_address=nodes.address)
    try:
        assert auto.process.wait(180) == 1
    finally:
        auto.stop()
    assert "is to run on GPUs, but CUDA failed (torch" in auto.errors.splitlines()[-1]
    with Server(
        tmp_path,
        tiny_llama,
        nodes.environment | collector.variables,  # which the nodes lack
        ray_address=nodes.address,
        tensor_parallel=2,
        pipeline_parallel=2,
        ranks_per_node=2,
        **CPUS_THAT_HOLD_GPUS,
        num_blocks=256,
    ) as server:
        [replica] = server.ready_replicas()
        (tmp_path / "rival").mkdir()
        rival = Server(tmp_path / "rival", tiny_llama, nodes.environment, ray_address=nodes.address)
        try:
            assert rival.process.wait(120) == 1
        finally:
            rival.stop()
        [line] = rival.errors.splitlines()
        assert "already runs an application named shoal" in line
        check_parity(server)
        assert [same.id for same in server.ready_replicas()] == [replica.id]
        first, second, third, fourth = replica.ranks
        assert first.node == second.node != third.node == fourth.node
        assert [(rank.stage, rank.layers) for rank in (second, third)] == [(0, 1), (1, 1)]
        assert {first.gpu, second.gpu} == {4, 6}
        assert third.gpu in {4, 6}

        def lose_a_node():
            next(node for node in workers if os.getsid(third.pid) == node.keeper.pid).stop()
            wait_for(lambda: server.status().queued == len(kinds), "the streams to come back")
            wait_for(lambda: "find room" in (server.status().pending or ""), "a reason")
            assert server.healthy()
            nodes.add(num_cpus=1, num_gpus=2)

        kinds = {name: KINDS[name] | {"max_new_tokens": 32} for name in ("penalties", "choices")}
        async with server.async_client() as client:
            traffic = Traffic(client, tmp_path, seconds_per_token=0.15)
            assert await traffic.run(kinds) == await traffic.run(kinds, lose_a_node)
        assert replica.id in server.status().last_death
        moves = wait_for(lambda: [s for s in collector.spans if s.name == "move"], "the traces")
        assert attributes(moves[0])["shoal.source"] == replica.id
        ranks = [psutil.Process(rank.pid) for rank in server.ready_replicas()[0].ranks]
    assert server.process.wait() == 0
    wait_for(lambda: all(map(is_gone, ranks)), "the application to leave the cluster")


async def test_the_public_builder_with_two_gateways_and_a_redeploy(nodes, tiny_llama, tmp_path):
    nodes.add(num_cpus=1, num_gpus=3)
    server = Endpoints()
    args = {"model": tiny_llama, "port": server.port, "grpc_port": server.grpc_port}
    args |= {"replicas": 2, "gateways": 2, "logits_processors": plugins.REGISTERED}
    args |= CPUS_THAT_HOLD_GPUS

    def deploy(**changes):
        command = [sys.executable, "-c", DEPLOY, nodes.address, json.dumps(args | changes)]
        subprocess.run(command, env=os.environ | nodes.environment, cwd=tmp_path, check=True)

    def gateways():
        return set(re.findall(r'owner="(gateway-\w+)"', server.http.get("/metrics").text))

    deploy(num_blocks=256)
    old = server.wait_until_at_rest(2).replicas
    assert len({replica.ranks[0].gpu for replica in old} & {4, 6, 7}) == 2
    wait_for(lambda: len(gateways()) == 2, "one gateway to show the metrics of both")

    def redeploy():
        deploy(num_blocks=300)

    kinds = {f"stream {number}": LONG | {"max_new_tokens": 160} for number in range(20)}
    async with server.async_client() as client:
        traffic = Traffic(client, tmp_path)
        assert await traffic.run(kinds) == await traffic.run(kinds, redeploy)
    status = server.wait_until_at_rest(2)
    assert [replica.total_blocks for replica in status.replicas] == [300, 300]
    assert status.last_death is None
    assert not {replica.id for replica in old} & {replica.id for replica in status.replicas}


async def test_behind_the_proxy_a_silent_call_lives_and_a_drain_ends_streams_with_an_error(
    nodes, tiny_llama, tmp_path
):
    nodes.add(num_cpus=1, num_gpus=0)
    server = Endpoints()
    args = {"model": tiny_llama, "port": server.port, "grpc_port": server.grpc_port}
    args |= {"device": "cpu", "logits_processors": plugins.REGISTERED, "drain_timeout_s": 1}

    def run(script, *arguments):
        command = [sys.executable, "-c", script, nodes.address, *arguments]
        subprocess.run(command, env=os.environ | nodes.environment, cwd=tmp_path, check=True)

    run(DEPLOY, json.dumps(args))
    async with server.async_client() as client, async_http(server) as http:
        traffic = Traffic(client, tmp_path, seconds_per_token=0.5)
        async with traffic.slowed():
            # Beams send nothing until they end, which is after the client's fourth ping.
            beams = {"num_beams": 2, "max_new_tokens": 100, "ignore_eos": True}
            assert (await client.generate("Hi", **beams, **traffic.brake)).choices

            body = {"prompt": "Hi", "stream": True, "max_tokens": 2000, "ignore_eos": True}
            async with http.stream("POST", "/v1/completions", json=body | traffic.brake) as reply:
                deleting = asyncio.create_task(asyncio.to_thread(run, DELETE))
                *_, error, done = [line async for line in reply.aiter_lines() if line]
                await deleting
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == "unavailable"
    assert done == "data: [DONE]"
