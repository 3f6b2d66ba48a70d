"""A stream that leaves a living replica takes its KV along."""

import asyncio

import pytest

from tests.cluster.rig import read
from tests.cluster.traffic import until
from tests.cluster.transfer.doubles import FaultyLink, Steps, ask, asking, bits

LONG = {"max_new_tokens": 150}


async def under_way(rig, asked):
    """A stream that crawls on replica a, and the answer that it should give."""
    expected, *_ = await ask(rig, asked, "a")
    (slow := Steps(rig.engines["a"])).gate.clear()
    opened = await rig.gateway.submit([asked])
    await until(lambda: slow.tokens > 12 and opened.history[-1].accepted)
    return opened, expected, slow


async def two_replicas(rig):
    return [(await rig.add_replica(name))[0] for name in "ab"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (None, {"num_return_sequences": 3}),
        (None, {"guidance_scale": 1.5, "negative_prompt_ids": list(range(5, 40))}),
        ("gemma2", {}),
        ("qwen3_next", {}),
    ],
)
async def test_a_drain_moves_streams_at_once_with_their_kv(make_rig, family, options):
    rig, asked = make_rig(family, speculation="off"), asking(**LONG | options)
    leaving, heir = await two_replicas(rig)
    steps = Steps(rig.engines["b"])
    opened, expected, _ = await under_way(rig, asked)
    await asyncio.wait_for(leaving.hand_over("a test drained it", 600, 600), 120)
    await leaving.leave(None)
    assert bits(await read(opened)) == expected
    first, second = opened.history
    assert (first.ending, second.replica_id, second.source_id) == ("drained", "b", "a")
    assert (opened.moves, heir.stats().handovers) == (0, 1)
    width = 2 if "guidance_scale" in options else 1
    # A stream that runs ahead of its gateway gives up the recurrent state that was wanted.
    again = first.tokens if family == "qwen3_next" else 0
    assert steps.tokens <= (second.tokens + again) * width + 4 * 3


async def test_beams_finish_where_they_are_until_the_replica_hurries(make_rig):
    rig, asked = make_rig(), asking(**LONG, num_beams=2, do_sample=False)
    leaving, _ = await two_replicas(rig)
    opened, expected, slow = await under_way(rig, asked)
    patient = asyncio.create_task(leaving.hand_over("scaled down", 600, 600))
    await until(lambda: rig.gateway.fleet.links["a"].is_leaving)
    since = slow.tokens
    await until(lambda: slow.tokens > since + 6)
    assert len(opened.history) == 1
    await asyncio.wait_for(asyncio.gather(patient, leaving.hand_over("drained", 0, 600)), 120)
    assert bits(await read(opened)) == expected
    assert opened.history[1].fetched_tokens == 100


async def test_a_lone_replica_that_hurries_hands_its_streams_back(make_rig):
    rig = make_rig()
    leaving, _ = await rig.add_replica("a")
    opened, expected, _ = await under_way(rig, asking(**LONG))
    await asyncio.wait_for(leaving.hand_over("drained", 0, 600), 120)
    assert rig.gateway.waiting
    await rig.add_replica("b")
    assert bits(await read(opened)) == expected


async def test_a_request_may_end_just_as_a_drain_begins(make_rig):
    host, _ = await make_rig().add_replica("a")

    class EndsAnother:
        """As the engine's thread may, between any two lines of the event loop's."""

        @property
        def channel(self):
            host._attempts.pop("another", None)

    host._attempts.update(one=EndsAnother(), another=EndsAnother())
    await host.hand_over("drained", 0, 0)
    assert host.departure == "hurried"


@pytest.mark.parametrize("lost", "ab")
async def test_either_replica_may_be_lost_while_the_kv_is_copied(make_rig, lost):
    rig = make_rig()
    hosts = dict(zip("ab", await two_replicas(rig), strict=True))
    opened, expected, slow = await under_way(rig, asking(**LONG))
    links = rig.gateway.fleet.links
    async with FaultyLink().before(links["a"]) as link:
        link.fault, link.at = "freeze", 2000
        assert rig.gateway.move(opened.requests[0], links["b"])
        assert not rig.gateway.move(opened.requests[0], links["b"])
        await until(lambda: len(link.seen) > link.at)
        await hosts[lost].leave("a test ended it")
        slow.gate.set()
        assert bits(await read(opened)) == expected
    assert opened.moves == (lost == "a")


async def test_a_stream_stays_if_its_heir_takes_other_weights_meanwhile(make_rig):
    rig = make_rig()
    await two_replicas(rig)
    opened, expected, slow = await under_way(rig, asking(**LONG))
    heir = rig.gateway.fleet.links["b"]
    assert rig.gateway.move(opened.requests[0], heir)
    heir.fingerprint = type(heir.fingerprint).parse(
        str(heir.fingerprint).replace(heir.fingerprint.weights, "0" * len(heir.fingerprint.weights))
    )
    await until(lambda: not rig.gateway.handovers._copying)
    slow.gate.set()
    assert (bits(await read(opened)), len(opened.history)) == (expected, 1)
