"""Autoscaling on a real Serve controller, with Serve's proxy as the ingress."""

import asyncio
import signal
import socket
from contextlib import closing

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from shoal.engine.errors import InvalidRequest, Overloaded, ShoalError
from tests.cluster.servers import Server, free_ports, is_gone, wait_for
from tests.cluster.traffic import LONG, Traffic, async_http, until
from tests.renewable import Renewable

pytestmark = pytest.mark.ray

REPORT_S = 1.0  # for the router to hear from a new replica


def just_used(port):
    """As after a restart: the server's end closed first, so the kernel keeps it for a minute."""
    address = ("127.0.0.1", port)
    with socket.create_server(address) as listener, socket.create_connection(address):
        listener.accept()[0].close()
    return port


@pytest.fixture(scope="module")
def servers(tiny_llama, tmp_path_factory):
    def start():
        delays = {"upscale_delay_s": 2, "downscale_delay_s": 4, "target_queue_delay_s": 60}
        return Server(
            tmp_path_factory.mktemp("scaling"),
            tiny_llama,
            ports=[just_used(port) for port in free_ports(2)],
            ingress="proxy",
            drain_timeout_s=2,
            replicas="0:2",
            num_blocks=256,
            max_running=20,
            max_queued=32,
            autoscaling=delays,
        )

    with closing(Renewable(start)) as servers:
        yield servers


@pytest.fixture
def server(servers):
    """It has anything from no replica to two."""
    return servers.get()


@pytest.fixture
async def one_replica(server, tmp_path_factory):
    """A small open stream wakes one replica, lets a second go, and restarts the wait to stop."""

    def settled():
        status = server.status()
        return [replica.state for replica in status.replicas] == ["ready"] and not status.pending

    async with server.async_client() as client:
        traffic, seen = Traffic(client, tmp_path_factory.mktemp("small"), 0.1), []
        async with traffic.slowed():
            call = asyncio.create_task(traffic.read("Hi", LONG | {"max_new_tokens": 2000}, seen))
            await until(lambda: len(seen) > 2 * REPORT_S / 0.1 and settled())
            assert call.cancel()
    await asyncio.to_thread(server.wait_until_at_rest, 1)


def test_the_proxy_gives_the_tokens_of_transformers(server, check_parity):
    assert server.http.get("/-/routes").json() == {"/": "shoal"}
    check_parity(server)
    with server.client() as client, pytest.raises(InvalidRequest, match="not registered"):
        client.generate("Hi", logits_processors=["unheard of"])


def test_the_proxy_has_reflection_and_health_on_loopback(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert {"shoal.v1.GenerationService", "grpc.health.v1.Health"} <= set(services)
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    assert {address.ip for _, address in server.listeners()} <= {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_hanging_up_behind_the_proxy_stops_the_work(server, tmp_path, protocol):
    def running():
        return sum(replica.running for replica in server.status().replicas)

    async with server.async_client() as client, async_http(server) as http:
        traffic = Traffic(client, tmp_path, seconds_per_token=0.1)
        options = {"max_new_tokens": 2000, "ignore_eos": True} | traffic.brake
        async with traffic.slowed():
            if protocol == "grpc":
                call = asyncio.create_task(client.generate("Hi", **options))
            else:
                body = {"prompt": "Hi", "stream": True} | options
                call = asyncio.create_task(http.post("/v1/completions", json=body))
            await until(running)
            call.cancel()
            await until(lambda: not running(), timeout_s=120)  # 2,000 tokens would take 200 s


async def test_replicas_follow_the_demand_for_blocks(server, one_replica, tmp_path):
    def count():
        return len(server.status().replicas)

    async with server.async_client() as client:
        traffic = Traffic(client, tmp_path)
        tiny = {"max_new_tokens": 2, "ignore_eos": True}
        for _ in range(6):
            await asyncio.gather(*(client.generate([5, n], **tiny) for n in range(40)))
            await asyncio.sleep(0.5)
            assert count() == 1

        async with traffic.slowed():
            huge = {"max_new_tokens": 900, "ignore_eos": True} | traffic.brake
            calls = [asyncio.create_task(client.generate([n] * 900, **huge)) for n in range(5, 9)]
            await until(lambda: count() == 2)
            # They crawl too. Short calls get their fair share at once, and would fill no queue.
            slow = LONG | traffic.brake
            burst = [client.generate([5, n], **slow) for n in range(100)]
            burst = [asyncio.ensure_future(call) for call in burst]
            await asyncio.wait(burst, return_when=asyncio.FIRST_EXCEPTION)
        outcomes = await asyncio.gather(*burst, return_exceptions=True)
        assert {type(o) for o in outcomes if isinstance(o, Exception)} == {Overloaded}
        assert [(await call).usage.completion_tokens for call in calls] == [900] * 4

        await until(lambda: count() == 0)
        assert server.healthy()
        assert server.status().last_death is None
        assert (await client.generate("Hi", **LONG)).usage.completion_tokens == 96


async def test_scaling_down_under_twenty_streams_loses_none(server, one_replica, tmp_path):
    """Huge requests fill one replica, so the streams go to the newer, which Serve stops first."""
    kinds = {f"stream {number}": LONG for number in range(20)}
    loop = asyncio.get_running_loop()

    def scale_down():
        busy = max(server.ready_replicas(), key=lambda replica: replica.running)
        assert busy.running > 10
        for call in calls:
            loop.call_soon_threadsafe(call.cancel)
        wait_for(lambda: len(server.ready_replicas()) == 1, "one replica to turn unready")
        wait_for(lambda: len(server.status().replicas) == 1, "it to leave")
        assert server.status().replicas[0].id != busy.id
        wait_for(lambda: server.status().replicas[0].running > 10, "the streams to move", 20)

    (tmp_path / "huge").mkdir()
    async with server.async_client() as client:
        traffic, ballast = Traffic(client, tmp_path, 0.02), Traffic(client, tmp_path / "huge", 0.05)
        async with ballast.slowed():
            huge = {"max_new_tokens": 900, "ignore_eos": True} | ballast.brake
            calls = [asyncio.create_task(client.generate([n] * 900, **huge)) for n in range(5, 9)]
            await asyncio.to_thread(wait_for, lambda: len(server.ready_replicas()) == 2, "a second")
            await asyncio.sleep(REPORT_S)
            answers = await traffic.run(kinds, scale_down)
        assert answers == await traffic.run(kinds)
    assert server.status().last_death is None


async def test_ctrl_c_ends_open_streams_with_an_error_and_leaves_nothing(
    servers, server, tmp_path, request
):
    request.addfinalizer(servers.close)
    async with server.async_client() as client:
        traffic, seen = Traffic(client, tmp_path), []
        async with traffic.slowed():
            call = asyncio.create_task(traffic.read("Hi", LONG | {"max_new_tokens": 2000}, seen))
            await until(lambda: seen)
            processes = server.processes()
            server.process.send_signal(signal.SIGINT)
            with pytest.raises(ShoalError) as raised:
                await call
    assert raised.value.code == "UNAVAILABLE"
    assert server.process.wait(60) == 0
    wait_for(lambda: all(map(is_gone, processes)), "every process to end", 5)
