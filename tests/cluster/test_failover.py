"""Real processes are killed and frozen under open streams. Clients must see only a pause."""

import asyncio
import json
import re

import psutil
import pytest

from shoal.engine.errors import ShoalError
from tests.cluster.servers import is_gone, wait_for
from tests.cluster.traffic import KINDS, LONG, Traffic, async_http

pytestmark = pytest.mark.ray

# Two of each, so that whichever replica is hit holds a good mix.
DOUBLED = {f"{name} {copy}": options for name, options in KINDS.items() for copy in (1, 2)}


@pytest.fixture(scope="module")
def expected(shared_server, tmp_path_factory):
    async def undisturbed():
        async with shared_server.async_client() as client:
            return await Traffic(client, tmp_path_factory.mktemp("undisturbed")).run(DOUBLED)

    shared_server.wait_until_at_rest(2)
    return asyncio.run(undisturbed())


def moved_streams(server):
    metrics = server.http.get("/metrics").text
    return float(re.search(r"^shoal_moved_streams_total\S* (\S+)", metrics, re.MULTILINE)[1])


def busiest(server):
    replica = max(server.ready_replicas(), key=lambda replica: replica.running)
    return replica, [psutil.Process(rank.pid) for rank in replica.ranks]


@pytest.mark.parametrize(
    ("rank", "blow", "cause"),
    [
        (0, "kill", "its process or its node was lost"),
        (1, "kill", "rank 1"),
        (0, "suspend", "stall_timeout_s"),
        (1, "suspend", "stall_timeout_s"),
    ],
)
async def test_streams_outlive_a_rank(live_server, live_traffic, expected, rank, blow, cause):
    moves, victims = moved_streams(live_server), []

    def fault():
        victims.extend(busiest(live_server))
        getattr(victims[1][rank], blow)()

    answers = await live_traffic.run(DOUBLED, fault)

    assert answers == expected
    assert len(json.loads(answers["json 1"][0][0]["text"])["ids"]) >= 20
    thoughtful = answers["thought, then a call 1"][0][0]
    assert thoughtful["reasoning"]
    assert len(json.loads(thoughtful["calls"].removeprefix("f"))["ids"]) >= 20
    assert moved_streams(live_server) > moves
    replica, processes = victims
    status = live_server.status()
    assert replica.id not in [other.id for other in status.replicas]
    assert replica.id in status.last_death
    assert cause in status.last_death
    assert live_server.healthy()
    assert all(line.startswith("{") for line in live_server.output.splitlines())
    wait_for(lambda: all(map(is_gone, processes)), "the whole group to be torn down")


async def test_a_drained_replica_hands_its_streams_over(live_server, live_traffic, expected):
    moves, death = moved_streams(live_server), live_server.status().last_death
    victims = []

    def running_elsewhere():
        return sum(replica.running for replica in live_server.ready_replicas())

    def drain():
        victims.extend(busiest(live_server))
        [heir] = [other for other in live_server.ready_replicas() if other.id != victims[0].id]
        with live_server.client() as client:
            client.drain_replica(victims[0].id)
        assert victims[0].id not in [replica.id for replica in live_server.ready_replicas()]
        wait_for(lambda: running_elsewhere() > heir.running, "the streams to move")

    assert await live_traffic.run(DOUBLED, drain) == expected
    assert (moved_streams(live_server), live_server.status().last_death) == (moves, death)
    wait_for(lambda: all(map(is_gone, victims[1])), "its ranks to end")
    assert victims[0].id not in [each.id for each in live_server.wait_until_at_rest(2).replicas]


def test_a_frozen_rank_is_noticed_with_no_request_to_tell(live_server):
    replica, processes = busiest(live_server)
    processes[1].suspend()
    wait_for(lambda: all(map(is_gone, processes)), "the whole group to be torn down")
    assert f"{replica.id}: a rank was suspended" in live_server.status().last_death


@pytest.mark.parametrize("blow", ["kill", "suspend"])
async def test_nothing_needs_the_router(live_server, live_traffic, expected, blow):
    router = psutil.Process(live_server.status().router.pid)

    def fault():
        getattr(router, blow)()
        with live_server.client() as client:
            assert client.generate("Hi", max_new_tokens=3, ignore_eos=True).choices[0].token_ids
        assert len(live_server.ready_replicas()) == 2

    assert await live_traffic.run(DOUBLED, fault) == expected
    wait_for(lambda: live_server.status().router.pid not in (None, router.pid), "a new router")
    wait_for(lambda: is_gone(router), "the old router to end")


async def test_a_request_that_kills_replicas_fails_alone(live_server, live_traffic, expected):
    poison = {"logits_processors": [{"name": "crash", "args": {"length": 4}}]}
    moves = moved_streams(live_server)

    def fault():
        with live_server.client() as client, pytest.raises(ShoalError, match="brought down"):
            client.generate([5, 6], **LONG, **poison)

    assert await live_traffic.run(DOUBLED, fault) == expected
    assert moved_streams(live_server) > moves + 1, "no other stream shared a replica with it"


async def test_a_client_resumes_on_the_gateway_that_replaces_its_own(
    live_server, expected, tmp_path
):
    [gateway] = live_server.gateways()
    replicas = {replica.id for replica in live_server.ready_replicas()}
    async with live_server.async_client(reconnect_s=120) as client:
        assert await Traffic(client, tmp_path).run(DOUBLED, gateway.kill) == expected
    assert {replica.id for replica in live_server.wait_until_at_rest(2).replicas} == replicas
    async with async_http(live_server) as http:
        reply = await http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})
    line = reply.headers["x-request-id"]
    await asyncio.to_thread(wait_for, lambda: line in live_server.output, "its request line")
