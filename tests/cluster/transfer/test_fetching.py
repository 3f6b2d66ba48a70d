"""A prefix that another replica has is fetched, and whatever fails to come is computed."""

import asyncio
import random

import pytest

from shoal.cluster.transfer import messages, taker
from tests.cluster.rig import read
from tests.cluster.traffic import until
from tests.cluster.transfer.doubles import FaultyLink, Steps, ask, asking


@pytest.mark.parametrize("family", [None, "gemma2", "qwen3_next"])
async def test_a_prefix_comes_from_a_peer_and_only_its_end_is_computed(make_rig, family):
    rig = make_rig(family, speculation="off")
    (giver, _), (host, _) = await rig.add_replica("a"), await rig.add_replica("b")
    steps = Steps(rig.engines["b"])
    expected, *_ = await ask(rig, asking(), "a")
    answer, cached, [stay] = await ask(rig, asking(), "b", "a")
    assert (answer, cached, steps.tokens) == (expected, 100, 8)
    assert (stay.source_id, stay.fetched_tokens, stay.ending) == ("a", 100, "finished")
    assert host.stats().fetched_tokens == 100
    assert host.stats().fetched_bytes == giver.stats().sent_bytes > 0
    assert (await ask(rig, asking(cache_salt="another"), "b", "a"))[1] == 0


async def test_a_burst_that_shares_a_prefix_fetches_it_once(make_rig):
    rig = make_rig()
    await rig.add_replica("a")
    host, engine = await rig.add_replica("b")
    expected, *_ = await ask(rig, asking(), "a")
    answers = await asyncio.gather(*(ask(rig, asking(), "b", "a") for _ in range(6)))
    assert [answer[:2] for answer in answers] == [(expected, 100)] * 6
    assert host.stats().fetched_bytes == 25 * engine.pages.page_sizes[0]


async def test_a_replica_with_other_arithmetic_is_not_asked(make_rig):
    rig = make_rig(dtype="float32")
    await rig.add_replica("a", dtype="bfloat16")
    await rig.add_replica("b")
    await ask(rig, asking(), "a")
    _, cached, [stay] = await ask(rig, asking(), "b", "a")
    assert (cached, stay.source_id) == (0, None)


async def test_a_transfer_may_fail_at_any_byte(make_rig, monkeypatch):
    monkeypatch.setattr(taker, "AVOID_S", 0)
    rig, dice = make_rig(), random.Random(0)
    await rig.add_replica("a")
    host, _ = await rig.add_replica("b")
    async with FaultyLink().before(rig.gateway.fleet.links["a"]) as link:

        async def check(salt):
            expected, *_ = await ask(rig, asking(cache_salt=salt), "a")
            answer, cached, _ = await ask(rig, asking(cache_salt=salt), "b", "a")
            assert answer == expected
            return cached

        assert await check("sound") == 100
        size = len(link.seen)
        monkeypatch.setattr(messages, "SILENCE_S", 0.2)
        places = [0, 3, size - 1, *dice.sample(range(1100), 8), *dice.sample(range(size), 4)]
        for link.fault in "cut", "flip":
            for link.at in places:
                await check(f"{link.fault} {link.at}")
        assert host.stats().failed_fetches > len(places)
        link.fault, link.at = "freeze", size // 2
        assert await check("frozen") == 0


async def test_a_request_that_is_fetching_counts_as_waiting_and_can_be_cancelled(make_rig):
    rig = make_rig()
    await rig.add_replica("a")
    host, _ = await rig.add_replica("b")
    await ask(rig, asking(), "a")
    async with FaultyLink().before(rig.gateway.fleet.links["a"]) as link:
        link.fault, rig.router.target, rig.router.source = "freeze", "b", "a"
        opened = await rig.gateway.submit([asking()])
        await until(lambda: link.seen and host.stats().waiting == 1)
        rig.router.source = None
        assert await read(await rig.gateway.submit([asking(cache_salt="beside it")]))
        opened.close()
        await until(lambda: host.idle and not host.stats().waiting)
    assert host.stats().served == 1


async def test_a_new_replica_warms_itself(make_rig):
    rig = make_rig()
    await rig.add_replica("a")
    expected, *_ = await ask(rig, asking(), "a")
    host, _ = await rig.add_replica("b")
    await until(lambda: host.stats().warmed_bytes)
    answer, cached, [stay] = await ask(rig, asking(), "b")
    assert (answer, cached, stay.source_id) == (expected, 100, None)
