"""Long prompts are computed on a prefill replica, and short ones where they decode."""

import asyncio

import pytest
from msgspec.structs import replace

from shoal.cluster.transfer.prefill import check_prefill
from shoal.engine.errors import SetupError
from shoal.engine.prompt_forms import CONTINUED, ENCODED
from shoal.engine.settings import EngineSettings
from tests.cluster.rig import read, request
from tests.cluster.traffic import until
from tests.cluster.transfer.doubles import Steps, ask, asking, bits

SPLIT = {"prefill_replicas": 1, "prefill_threshold": 64, "speculation": "off"}


async def split(rig):
    """The answer of the decoding replica alone, and the two hosts."""
    decoder, _ = await rig.add_replica("d")
    prefiller, _ = await rig.add_replica("p", "prefill")
    rig.config.__dict__["prefill_threshold"] = 1000
    expected, *_ = await ask(rig, asking(cache_salt="alone"), "d")
    rig.config.__dict__["prefill_threshold"] = 64
    return expected, decoder, prefiller


@pytest.mark.parametrize("family", [None, "gemma2", "qwen3_next"])
async def test_the_decoding_replica_computes_only_the_last_block(make_rig, family):
    rig = make_rig(family, **SPLIT)
    expected, _, prefiller = await split(rig)
    decoding, prefilling = (Steps(rig.engines[name]) for name in "dp")
    answer, cached, [stay] = await ask(rig, asking(), "d")
    assert (answer, decoding.tokens, prefilling.tokens) == (expected, 8, 101)
    assert (cached, stay.source_id, stay.is_prefilled) == (0, "p", True)
    assert (await ask(rig, asking(), "d"))[:2] == (expected, 100)

    await ask(rig, request(prompt=range(3, 60), logprobs=0), "d")
    await ask(rig, asking(prompt_logprobs=0, cache_salt="scored"), "d")
    assert (prefilling.tokens, prefiller.stats().served) == (101, 1)


async def test_a_prefill_replica_fetches_the_start_of_a_conversation(make_rig):
    rig = make_rig(**SPLIT)
    await split(rig)
    prefilling, longer = Steps(rig.engines["p"]), asking(cache_salt="alone")
    longer.prompt_ids.extend(range(3, 103))
    _, cached, _ = await ask(rig, longer, "d", "d")
    assert (cached, prefilling.tokens) == (100, 101)


async def test_a_prefilled_prompt_is_no_cache_hit_though_another_is_fetched_after_it(make_rig):
    rig = make_rig(**SPLIT)
    await split(rig)
    guided = asking(guidance_scale=1.5, negative_prompt_ids=list(range(5, 40)))
    _, cached, [stay] = await ask(rig, guided, "d", "d")
    assert (cached, stay.is_prefilled) == (0, True)


@pytest.mark.parametrize("event", ["lost", "cancelled"])
async def test_chunks_come_while_the_prompt_is_computed(make_rig, event):
    rig = make_rig(**SPLIT | {"max_batch_tokens": 4})
    expected, decoder, prefiller = await split(rig)
    prefilling, decoding = (Steps(rig.engines[name]) for name in "pd")
    prefilling.gate.clear()
    prefilling.crawl_s = 0.5
    opened = await rig.gateway.submit([asking()])
    await until(lambda: decoder.stats().fetched_bytes)
    assert prefilling.tokens < 101
    if event == "cancelled":
        opened.close()
        await until(lambda: prefiller.idle and not prefiller.stats().running)
        assert (prefiller.stats().served, decoding.tokens) == (0, 0)
    else:
        await prefiller.leave("a test ended it")
        assert bits(await read(opened)) == expected
        assert 8 < decoding.tokens < 108
        assert (opened.moves, decoder.stats().failed_fetches) == (0, 1)


async def test_a_patient_drain_does_not_cut_a_prefill_short(make_rig):
    rig = make_rig(**SPLIT | {"max_batch_tokens": 4})
    expected, decoder, _ = await split(rig)
    await rig.add_replica("heir")
    (prefilling := Steps(rig.engines["p"])).gate.clear()
    prefilling.crawl_s = 60
    opened = await rig.gateway.submit([asking()])
    drain = asyncio.create_task(decoder.hand_over("scaled down", 600, 600))
    await until(lambda: rig.gateway.fleet.links["d"].is_leaving)
    rig.gateway.handovers.empty(rig.gateway.fleet.links["d"])
    has_moved = bool(rig.gateway.handovers._copying) or len(opened.history) > 1
    prefilling.gate.set()
    assert (has_moved, bits(await read(opened))) == (False, expected)
    await asyncio.wait_for(drain, 120)


async def test_a_prefill_replica_that_is_far_behind_is_passed_over(make_rig):
    rig = make_rig(**SPLIT)
    expected, *_ = await split(rig)
    snapshot = rig.gateway.fleet.links["p"].snapshot
    snapshot.stats = replace(snapshot.stats, longest_wait_s=11)
    answer, _, [stay] = await ask(rig, asking(), "d")
    assert (answer, stay.source_id) == (expected, None)


async def test_urgent_pages_get_many_visits_between_two_steps(make_rig):
    rig = make_rig()
    _, engine = await rig.add_replica("a")
    steps = Steps(rig.engines["a"])
    steps.gate.clear()
    opened = await rig.gateway.submit([request(max_new_tokens=200, ignore_eos=True)])

    def visit_often():
        return [engine.between_steps(lambda: steps.tokens).result() for _ in range(8)]

    with engine.pages.urgently():
        assert len(set(await asyncio.to_thread(visit_often))) < 8
    opened.close()


async def test_a_prefill_replica_takes_no_stream(make_rig):
    rig = make_rig(**SPLIT)
    await rig.add_replica("p", "prefill")
    assert not rig.gateway.fleet.usable()


@pytest.mark.parametrize(
    ("caching", "form", "cause"),
    [(False, CONTINUED, "needs prefix_caching"), (True, ENCODED, "decoder-only")],
)
def test_what_cannot_be_split_is_refused(caching, form, cause):
    with pytest.raises(SetupError, match=cause):
        check_prefill(EngineSettings(model="any", prefix_caching=caching), form)
