"""An undisturbed server: answers, listeners, logs, cancelling, overload and routing."""

import asyncio
import ipaddress
import json
import random
import time
from contextlib import aclosing, suppress

import httpx
import pytest

from shoal.cluster.status import CheckStatus
from shoal.engine.errors import DeadlineExceeded, InvalidRequest, NotFound, Overloaded
from tests.cluster.servers import wait_for
from tests.cluster.traffic import LONG, async_http, until

pytestmark = pytest.mark.ray

ENDLESS = {"max_new_tokens": 2000, "ignore_eos": True}
REPORT_S = 1.2  # by then the router has heard from every replica


def total(server, counter):
    return sum(getattr(replica, counter) for replica in server.status().replicas)


def test_two_ranks_give_the_tokens_of_transformers(live_server, check_parity):
    check_parity(live_server)


def test_status_names_each_rank(live_server):
    status = live_server.status()
    ranks = [rank for replica in status.replicas for rank in replica.ranks]
    assert [(rank.device, rank.kv_heads) for rank in ranks] == [("cpu", 2), ("cpu", 1)] * 2
    pids = {status.router.pid, *(rank.pid for rank in ranks)}
    assert len(pids) == 5
    assert all(CheckStatus(name="sum over ranks") in rank.checks for rank in ranks)
    assert pids < {process.pid for process in live_server.processes()}


def test_every_socket_is_on_loopback(live_server):
    addresses = [
        address.ip
        for process in live_server.processes()
        for socket in process.net_connections("inet")
        for address in (socket.laddr, socket.raddr)
        if address
    ]
    assert len(live_server.listeners()) > 10
    for address in map(ipaddress.ip_address, addresses):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_the_process_that_probes_cloud_metadata_is_not_started(live_server):
    commands = [" ".join(process.cmdline()[:4]) for process in live_server.processes()]
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)


def test_standard_output_holds_request_lines_and_nothing_else(live_server):
    reply = live_server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2})
    request_id = reply.headers["x-request-id"]
    wait_for(lambda: request_id in live_server.output, "the request's line")
    assert all("request_id" in json.loads(line) for line in live_server.output.splitlines())


def test_a_refusal_by_the_replica_comes_before_the_stream(live_server):
    body = {"prompt": "Hi", "stream": True, "logits_processors": ["unheard of"]}
    reply = live_server.http.post("/v1/completions", json=body)
    assert reply.status_code == 400
    assert "not registered" in reply.json()["error"]["message"]


def test_a_request_larger_than_the_pool_is_refused_and_the_next_is_served(live_server):
    with live_server.client() as client:
        with pytest.raises(InvalidRequest):
            client.generate([5] * 2048, max_new_tokens=1)
        with pytest.raises(NotFound):
            client.drain_replica("no such replica")
        assert client.generate([5], max_new_tokens=2, ignore_eos=True).usage.completion_tokens == 2


@pytest.mark.parametrize("stream", [False, True])
async def test_hanging_up_on_http_stops_the_work(live_server, live_traffic, stream):
    served = total(live_server, "generated_tokens")
    body = {"prompt": "Hi", "stream": stream, "n": 3} | ENDLESS | live_traffic.brake
    async with live_traffic.slowed(), async_http(live_server) as http:
        call = asyncio.create_task(http.post("/v1/completions", json=body))
        await until(lambda: total(live_server, "generated_tokens") > served)
        call.cancel()
        await asyncio.to_thread(live_server.wait_until_at_rest, 2)
    assert total(live_server, "generated_tokens") - served < 1500


async def test_a_deadline_stops_the_work(live_server, live_traffic):
    served = total(live_server, "generated_tokens")
    async with live_traffic.slowed(), live_server.async_client() as client:
        with pytest.raises(DeadlineExceeded):
            await client.generate("Hi", timeout=0.5, **ENDLESS, **live_traffic.brake)
        await asyncio.to_thread(live_server.wait_until_at_rest, 2)
    assert total(live_server, "generated_tokens") - served < 1000


async def test_random_cancels_leak_no_block_and_no_booking(live_server):
    dice = random.Random(0)
    prefixes = [[dice.randrange(3, 259) for _ in range(80)] for _ in range(3)]
    slots, finished = asyncio.Semaphore(40), []

    async def one(client, prompt, options, patience_s):
        async with slots:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    finished.append(await client.generate(prompt, **options))

    async with live_server.async_client() as client, asyncio.TaskGroup() as group:
        for seed in range(500):
            prompt = [*dice.choice(prefixes)[: dice.randrange(1, 80)], dice.randrange(3, 259)]
            options = {"max_new_tokens": dice.randrange(1, 12), "do_sample": True, "seed": seed}
            options["num_return_sequences"] = dice.choice([1, 1, 3])
            patience_s = dice.choice([None, dice.random() ** 3])
            group.create_task(one(client, prompt, options, patience_s))
    assert 200 < len(finished) < 500
    live_server.wait_until_at_rest(2)


async def test_a_full_queue_refuses_at_once_and_recovers(live_server, live_traffic):
    room = 2 * live_server.settings["max_running"] + live_server.settings["max_queued"]
    options = LONG | live_traffic.brake

    async def start(client):
        stream = client.stream([5], **options)
        async with aclosing(stream):
            async for _ in stream:
                pass

    async with live_server.async_client() as client, async_http(live_server) as http:
        async with live_traffic.slowed():
            calls = [asyncio.create_task(start(client)) for _ in range(room + 20)]
            await until(lambda: sum(call.done() for call in calls) >= 20)
            reply = await http.post("/v1/completions", json={"prompt": [[5]] * 30} | options)
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert reply.status_code == httpx.codes.TOO_MANY_REQUESTS
    assert "retry-after" in reply.headers
    assert all(outcome is None or isinstance(outcome, Overloaded) for outcome in outcomes)
    assert live_server.settings["max_queued"] <= outcomes.count(None) <= room


@pytest.mark.parametrize("shared", [0, 96])
async def test_a_burst_is_spread_over_the_replicas(live_server, shared):
    dice = random.Random(shared)
    prefix = [dice.randrange(3, 259) for _ in range(shared)]
    prompts = [[*prefix, dice.randrange(3, 259), dice.randrange(3, 259)] for _ in range(48)]
    await asyncio.sleep(REPORT_S)
    before = [replica.served for replica in live_server.status().replicas]
    async with async_http(live_server) as http:
        body = {"prompt": prompts, "max_tokens": 8, "ignore_eos": True}
        (await http.post("/v1/completions", json=body)).raise_for_status()
    after = [replica.served for replica in live_server.status().replicas]
    assert min(now - then for now, then in zip(after, before, strict=True)) >= 14


def test_a_prompt_returns_to_the_replica_that_has_it_cached(live_server):
    dice = random.Random(5)
    with live_server.client() as client:
        for _ in range(3):
            prompt = [dice.randrange(3, 259) for _ in range(400)]
            client.generate(prompt, max_new_tokens=1)
            live_server.wait_until_at_rest(2)
            time.sleep(REPORT_S)
            assert client.generate(prompt, max_new_tokens=1).usage.cached_tokens >= 384
        assert client.generate(prompt, max_new_tokens=1, cache_salt="x").usage.cached_tokens == 0
