"""The gateway's dispatcher against real engines over real channels, with no Ray in between."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import pytest

from shoal.cluster.gateway import placing, queue_order, stream
from shoal.cluster.transport import wire
from shoal.cluster.transport.channel import Channel
from shoal.cluster.transport.connections import Endpoint
from shoal.cluster.transport.listener import Listener
from shoal.engine.errors import (
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    ShoalError,
    Unavailable,
)
from shoal.engine.messages import Delta, Request
from shoal.engine.options.model import Options
from shoal.engine.scheduling.share import FairShare
from tests.cluster.rig import Rig, content, read, request
from tests.cluster.traffic import until
from tests.models import save_tiny_model


@pytest.fixture
async def make_rig(tiny_llama):
    with ExitStack() as cleanup:
        yield lambda **settings: Rig(cleanup, model=tiny_llama, **settings)


async def test_a_slow_reader_frees_its_blocks_and_still_gets_whole_choices(make_rig, monkeypatch):
    rig = make_rig()
    _, engine = await rig.add_replica("a")
    asked = request(max_new_tokens=300, num_return_sequences=3)
    expected = await read(await rig.gateway.submit([asked]))

    monkeypatch.setattr(stream, "MAX_UNREAD", 30)
    monkeypatch.setattr(stream, "SLOW_AFTER_S", 0)
    slow = await rig.gateway.submit([asked])
    await until(lambda: (s := engine.stats()).free_blocks == s.total_blocks and not s.waiting)
    assert len(await read(await rig.gateway.submit([request()]))) == 8
    held = await anext(slow)
    assert len(held) == 31
    assert content(held + await read(slow)) == content(expected)
    assert slow.moves == 0


async def test_a_resumed_request_reports_the_usage_of_its_first_attempt(make_rig):
    rig = make_rig()
    first, _ = await rig.add_replica("a")
    asked = request(prompt=range(3, 100), max_new_tokens=600, prompt_logprobs=0)
    expected = await read(await rig.gateway.submit([asked]))
    opened = await rig.gateway.submit([asked])
    deltas = await anext(opened)
    await first.leave("a test ended it")
    await rig.add_replica("b")
    deltas += await read(opened)

    assert content(deltas) == content(expected)
    assert opened.moves == 1
    assert len({delta.cached_tokens for delta in deltas}) == 1
    assert sum(delta.prompt_logprobs is not None for delta in deltas) == 1


async def test_one_invalid_prompt_cancels_the_rest_of_its_call(make_rig):
    rig = make_rig()
    host, _ = await rig.add_replica("a")
    with pytest.raises(InvalidRequest):
        await rig.gateway.submit([request(max_new_tokens=2000), request("bad", prompt=[10**6])])
    await until(lambda: host.idle)
    assert not rig.gateway.fleet.links["a"].requests


async def test_waiting_for_a_replica_is_bounded(make_rig):
    rig = make_rig(replica_wait_s=0.3, max_queued=2)
    with pytest.raises(Overloaded):
        await rig.gateway.submit([request(name) for name in "abc"])
    assert not rig.gateway.waiting
    with pytest.raises(DeadlineExceeded):
        await rig.gateway.submit([request()], deadline=0.0)
    with pytest.raises(Unavailable, match="replica_wait_s"):
        await rig.gateway.submit([request(name) for name in "ab"])
    assert not rig.gateway.waiting


async def test_a_nearly_full_queue_takes_all_of_a_call_or_none(make_rig):
    rig = make_rig(max_queued=6)
    three = [request(name, num_return_sequences=3, ignore_eos=True) for name in "abc"]
    calls = [asyncio.create_task(rig.gateway.submit(three[:1]))]
    await until(lambda: rig.gateway.waiting)
    with pytest.raises(Overloaded):
        await rig.gateway.submit(three[1:])
    calls.append(asyncio.create_task(rig.gateway.submit(three[1:2])))
    await until(lambda: len(rig.gateway.waiting) == 2)
    await rig.add_replica("a")
    for call in calls:
        ends = [delta.choice for delta in await read(await call) if delta.finish_reason]
        assert sorted(ends) == [0, 1, 2]


async def test_hanging_up_while_queued_costs_no_work(make_rig):
    rig = make_rig(max_running=1)
    at_the_gateway = asyncio.create_task(rig.gateway.submit([request()]))
    await until(lambda: rig.gateway.waiting)
    at_the_gateway.cancel()
    await until(lambda: not rig.gateway.waiting)

    host, engine = await rig.add_replica("a")
    running = await rig.gateway.submit([request(max_new_tokens=2000, ignore_eos=True)])
    at_the_replica = await rig.gateway.submit([request()])
    await until(lambda: (s := engine.stats()).running == s.waiting == 1)
    at_the_replica.close()
    await until(lambda: not engine.stats().waiting)
    assert engine.stats().running == 1
    running.close()
    await until(lambda: host.idle and (s := engine.stats()).free_blocks == s.total_blocks)


async def test_other_tasks_run_while_a_large_call_is_sent(make_rig, monkeypatch):
    monkeypatch.setattr(placing, "_TURN_S", 0)
    rig = make_rig()
    await rig.add_puppet("a")
    call = asyncio.create_task(rig.gateway.submit([request(name) for name in "abcd"]))
    sent, seen = rig.gateway.fleet.links["a"].requests, set()
    async with asyncio.timeout(30):
        while len(sent) < 4:
            seen.add(len(sent))
            await asyncio.sleep(0)
    call.cancel()
    assert seen == {0, 1, 2, 3}


async def test_resumed_work_is_paced_goes_first_and_is_never_refused(make_rig, monkeypatch):
    monkeypatch.setattr(queue_order, "_RESUMING_FOR_S", 1000)
    rig = make_rig(max_queued=20)
    doomed, inbox = await rig.add_puppet("a")
    call = asyncio.create_task(rig.gateway.submit([request(str(n)) for n in range(20)]))
    await until(lambda: len(inbox) == 20)
    doomed.close()
    await until(lambda: len(rig.gateway.waiting) == 20)
    with pytest.raises(Overloaded):
        await rig.gateway.submit([request()])

    heir, inbox = await rig.add_puppet("b")
    for answered in range(12):
        sent = queue_order.RESUMING_PER_REPLICA + answered
        await until(lambda sent=sent: len(inbox) >= sent)
        assert len(inbox) == sent
        heir.send(wire.Output([Delta(inbox[answered].attempt_id, 0, 0, [9], "x")]))
    await until(lambda: len(inbox) == 20)
    call.cancel()


async def test_a_silent_replica_is_killed_and_its_late_tokens_are_dropped(make_rig):
    rig = make_rig(stall_timeout_s=0.4)
    frozen, inbox = await rig.add_puppet("a")
    call = asyncio.create_task(rig.gateway.submit([request(max_new_tokens=2)]))
    await until(lambda: inbox)
    stale = inbox[0].attempt_id
    frozen.send(wire.Accepted(stale))
    frozen.send(wire.Output([Delta(stale, 0, 0, [9], "é")]))
    await until(lambda: rig.killed)

    heir, inbox = await rig.add_puppet("b")
    await until(lambda: inbox)
    [progress] = inbox[0].request().resume
    assert (progress.token_ids, progress.text_offset) == ([9], 1)
    heir.send(wire.Output([Delta(stale, 0, 1, [66], "?")]))
    heir.send(wire.Output([Delta(inbox[0].attempt_id, 0, 1, [10], "!", "length")]))
    assert [(d.request_id, d.token_ids) for d in await read(await call)] == [
        ("r", [9]),
        ("r", [10]),
    ]
    assert [member.replica_id for member in rig.killed] == ["a"]


async def test_a_replica_that_is_met_while_it_loads_new_weights_gets_no_stream(make_rig):
    rig = make_rig()
    replica, _ = await rig.add_puppet("a")
    replica.send(wire.Snapshot("updating", is_loading=True))
    await until(lambda: rig.gateway.fleet.links["a"].is_updating)
    assert not rig.gateway.fleet.usable()


async def test_a_bystander_survives_any_number_of_unrelated_deaths(make_rig):
    rig = make_rig()
    call = asyncio.create_task(rig.gateway.submit([request(max_new_tokens=2000)]))
    position = 0
    for death in range(7):
        replica, inbox = await rig.add_puppet(str(death))
        await until(lambda inbox=inbox: inbox)
        replica.send(wire.Accepted(inbox[0].attempt_id))
        replica.send(wire.Output([Delta(inbox[0].attempt_id, 0, position, [9] * 200, "")]))
        position += 200
        replica.send(wire.Leaving("a test ended it"))
        await until(lambda: rig.gateway.waiting)
    opened = await call
    assert (opened.moves, len(await anext(opened))) == (7, 7)
    opened.close()


async def lose_a_replica_before_any_output(rig, name):
    replica, inbox = await rig.add_puppet(name)
    await until(lambda: inbox)
    replica.send(wire.Accepted(inbox[0].attempt_id))
    replica.send(wire.Leaving("a test ended it"))
    await until(lambda: name not in rig.gateway.fleet.links)


async def test_a_request_fails_only_at_the_second_replica_that_it_loses_alone(make_rig):
    rig = make_rig()
    call = asyncio.create_task(rig.gateway.submit([request()]))
    for name in "abc":
        await lose_a_replica_before_any_output(rig, name)
        assert rig.gateway.waiting
    await lose_a_replica_before_any_output(rig, "d")
    with pytest.raises(ShoalError, match="brought down"):
        await read(await call)


async def test_a_server_with_no_queue_can_still_be_woken(make_rig):
    rig = make_rig(max_queued=0, replicas="0:1")
    call = asyncio.create_task(rig.gateway.submit([request()]))
    await until(lambda: rig.gateway.waiting or call.done())
    with pytest.raises(Overloaded):
        await rig.gateway.submit([request()])
    assert call.cancel()


def test_every_option_survives_the_wire():
    options = Options.parse(
        {
            "seed": 2**64 - 1,
            "logit_bias": {5: -1.5},
            "sequence_bias": [([3, 4], float("-inf"))],
            "exponential_decay_length_penalty": (3, 1.1),
            "watermarking_config": {"bias": 1.0},
            "structured_output": {"json_schema": {"const": None, "maximum": 10**30}},
            "logits_processors": [{"name": "mine", "args": {"unset": None}}],
        }
    )
    sent = Request("id", [1, 2], options, elapsed_s=1.5)
    assert wire.Submit.of(sent).request() == sent


async def test_a_channel_needs_its_secret_and_keeps_large_messages_in_order():
    received = []
    listener = Listener("127.0.0.1", lambda c: c.receive(wire.Cancel, received.append, list))
    host, port = listener.endpoint.host, listener.endpoint.port
    stranger = await Channel.connect(Endpoint(host, port, bytes(32)))
    stranger.receive(wire.Cancel, received.append, list)
    stranger.send(wire.Cancel("unwelcome"))
    await asyncio.wait_for(stranger.closed.wait(), 30)

    channel = await Channel.connect(listener.endpoint)
    sent = [wire.Cancel(str(number) * 3_000_000) for number in range(8)]
    await asyncio.to_thread(lambda: [channel.send(message) for message in sent])
    await until(lambda: len(received) == len(sent))
    assert received == sent
    channel.close()
    listener.close()


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("other"), seed=1)
    return str(folder)


async def test_a_moved_stream_keeps_its_weights_and_prefers_its_arithmetic(make_rig, other_weights):
    rig, asked = make_rig(), request(max_new_tokens=1500, ignore_eos=True)
    hosts = {"first": (await rig.add_replica("first"))[0]}
    begun_by = rig.gateway.fleet.links["first"].fingerprint
    for name, changes in [
        ("other", {"model": other_weights}),
        ("coarser", {"dtype": "bfloat16"}),
        ("equal", {}),
    ]:
        hosts[name], _ = await rig.add_replica(name, **changes)
    opened = await rig.gateway.submit([asked])
    [tracked] = opened.requests
    for name in ("first", "equal", "coarser"):
        await until(lambda: tracked.attempt and tracked.attempt.has_output)
        assert tracked.attempt.link.id == name
        assert opened.fingerprint.model == begun_by.model
        assert (opened.fingerprint == begun_by) == (name != "coarser")
        await hosts[name].leave(None)
    with pytest.raises(Unavailable, match="has been replaced"):
        await read(opened)

    with pytest.raises(InvalidRequest, match=r"resume\.system_fingerprint"):
        await rig.gateway.submit([asked], begun_by=begun_by)
    assert len(await read(fresh := await rig.gateway.submit([request()]))) == 8
    assert fresh.fingerprint.weights != begun_by.weights


async def test_a_gateway_uses_no_replica_with_another_tokenizer(make_rig):
    rig = make_rig(replica_wait_s=0.2)
    await rig.add_replica("a")
    rig.gateway.expect_text("another")
    with pytest.raises(Unavailable, match="no replica was ready"):
        await rig.gateway.submit([request()])
    rig.gateway.expect_text(rig.gateway.fleet.links["a"].fingerprint.text)
    assert len(await read(await rig.gateway.submit([request()]))) == 8


@pytest.mark.parametrize("while_compiling", [False, True])
async def test_a_killer_costs_four_replicas_once(make_rig, while_compiling):
    rig, killer = make_rig(), {"stop_regex": "a"}
    call = asyncio.create_task(rig.gateway.submit([request(**killer)]))
    for name in "abcd":
        replica, inbox = await rig.add_puppet(name)
        await until(lambda inbox=inbox: inbox)
        if not while_compiling:
            replica.send(wire.Accepted(inbox[0].attempt_id))
        replica.send(wire.Leaving("a test ended it"))
        await until(lambda name=name: name not in rig.gateway.fleet.links)
    with pytest.raises(ShoalError, match="do not retry"):
        await read(await call)
    await rig.add_replica("e")
    retry = request("again", prompt=(5, 6 + while_compiling), seed=2, cache_salt="new", **killer)
    with pytest.raises(InvalidRequest, match="brought down"):
        await rig.gateway.submit([retry])
    assert await read(await rig.gateway.submit([replace(retry, share=FairShare("another"))]))
