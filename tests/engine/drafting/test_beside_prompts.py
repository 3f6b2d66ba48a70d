"""Drafts in steps that also read a prompt. Times are those of a made-up machine."""

import pytest

from shoal.engine.cache.kinds import FULL, State
from shoal.engine.scheduling.share import FairShare
from shoal.engine.scheduling.smoothing import Smoothing
from shoal.engine.scheduling.step_costs import KnownCosts, LinearCosts, Work
from tests.engine.drafting.copying_model import COPYING, drafting_engine, plain_engine

DEAR_KV = LinearCosts(step_s=10, sequence_s=0, token_s=1, context_token_s=0.3, token_pair_s=0)
CHEAP_KV = DEAR_KV._replace(context_token_s=0.01)
LONG = {"max_new_tokens": 100, "ignore_eos": True, "logprobs": 1}
PROMPT_TOKENS, GAP_S = 240, 100


def beside_a_prompt(fake, costs=DEAR_KV, target=GAP_S, tenant="a"):
    """A stream's answer, and the (start, end) of each chunk in the steps that it shared."""
    fake.engine.scheduler.smoothing = Smoothing(target, KnownCosts(costs))
    stream = fake.add(COPYING, FairShare("a"), **LONG)
    fake.step()
    fake.add([9] * PROMPT_TOKENS, FairShare(tenant), max_new_tokens=1)
    fake.drain()
    steps = [
        [(end - count, end) for end, count in zip(plan.context_lens, counts, strict=True)]
        for plan in fake.runner.plans
        if len(counts := plan.query_starts[1:] - plan.query_starts[:-1]) == 2
    ]
    return fake.outcome(stream), steps


def stream_tokens(steps):
    return [end - start for (start, end), _ in steps]


def test_a_stream_whose_kv_is_dear_drafts_and_keeps_its_answer():
    answer, steps = beside_a_prompt(drafting_engine())
    expected, plain_steps = beside_a_prompt(plain_engine())
    assert answer == expected
    assert sum(stream_tokens(steps)) > 3 * len(plain_steps)


def test_the_prompt_makes_room_for_the_guesses():
    _, steps = beside_a_prompt(drafting_engine())
    within = [spans for spans in steps if spans[1][1] - spans[1][0] > 16]  # it always gets 16
    assert max(stream_tokens(within)) > 1
    assert all(DEAR_KV.seconds(Work.of_step(spans)) <= GAP_S + 5 for spans in within)


@pytest.mark.parametrize(
    ("machine", "setting"),
    [
        ({}, {"costs": CHEAP_KV}),
        ({"max_batch_tokens": 32}, {"target": "off"}),
        ({"asynchronous": True}, {}),
        ({"groups": (FULL, State(1))}, {}),
        ({}, {"target": 20}),  # which the decode alone takes
    ],
)
def test_elsewhere_drafts_wait_for_the_prompt(machine, setting):
    fake = drafting_engine(**machine)
    _, steps = beside_a_prompt(fake, **setting)
    assert set(stream_tokens(steps)) == {1}
    assert fake.engine.stats().drafted_tokens


def test_drafts_take_no_time_from_another_tenants_prompt():
    _, steps = beside_a_prompt(drafting_engine(), tenant="b")
    _, plain_steps = beside_a_prompt(plain_engine(), tenant="b")
    assert steps == plain_steps
