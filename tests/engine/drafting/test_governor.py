"""When the engine drafts by itself, and how much. Times are those of a made-up machine."""

import pytest

from shoal.engine.cache.kinds import FULL
from shoal.engine.decoding.drafting.prices import DraftPrices
from shoal.engine.scheduling.share import FairShare
from tests.engine.drafting.copying_model import COPYING, FREE, drafting_engine, plain_engine

LONG = {"max_new_tokens": 100, "ignore_eos": True}


def run_together(fake, prompts, **options):
    request_ids = [fake.add(prompt, **LONG | options) for prompt in prompts]
    fake.drain()
    return [fake.outcome(request_id) for request_id in request_ids]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_reply_that_copies_takes_few_steps(asynchronous):
    fake = drafting_engine(asynchronous=asynchronous)
    assert fake.run(COPYING, **LONG) == plain_engine().run(COPYING, **LONG)
    stats = fake.engine.stats()
    assert stats.steps < 25
    assert stats.accepted_tokens == stats.drafted_tokens > 75


def test_a_reply_that_copies_nothing_loses_no_time_and_is_planned_ahead():
    fake, plain = drafting_engine(asynchronous=True), plain_engine(asynchronous=True)
    assert fake.run(FREE, do_sample=True, **LONG) == plain.run(FREE, do_sample=True, **LONG)
    assert fake.runner.now <= plain.runner.now
    assert fake.runner.planned_ahead == plain.runner.planned_ahead == 99


def test_matches_that_keep_failing_are_soon_not_drafted():
    fake = drafting_engine(free_tokens=1)
    fake.run(FREE, allowed_token_ids=list(range(10, 18)), do_sample=True, temperature=9.0, **LONG)
    assert 0 < fake.engine.stats().drafted_tokens < 10


@pytest.mark.parametrize("asynchronous", [False, True])
def test_steps_that_are_bound_by_arithmetic_soon_get_hardly_any_drafts(asynchronous):
    fake = drafting_engine(free_tokens=1, asynchronous=asynchronous)
    for _ in range(2):  # each size of draft is tried first
        run_together(fake, [COPYING] * 2, max_new_tokens=200)
    assert fake.engine.stats().drafted_tokens
    fake.runner.plans.clear()
    fake.runner.planned_ahead = 0
    run_together(fake, [COPYING] * 2, max_new_tokens=200)
    assert sum(len(plan.token_ids) > 2 for plan in fake.runner.plans) < 10
    assert fake.runner.planned_ahead >= 200 * asynchronous


def test_drafts_leave_every_decode_its_token_and_every_prompt_its_chunk():
    fake = drafting_engine(max_batch_tokens=8)
    for _ in range(3):
        fake.add(COPYING, **LONG)
    while not any(job.num_drafted for job in fake.engine.jobs.values()):
        fake.step()
    assert len(fake.runner.plans[-1].context_lens) == 3
    fake.add([9] * 20)
    for _ in range(4):
        fake.step()
        assert fake.runner.plans[-1].query_starts.tolist() == [0, 1, 2, 3, 8]


def test_drafts_cause_no_preemption():
    engines = [make(num_blocks=30, groups=(FULL,)) for make in (drafting_engine, plain_engine)]
    for fake in engines:
        run_together(fake, [COPYING, COPYING[1:]], max_new_tokens=50)
    ours, theirs = (fake.engine.stats() for fake in engines)
    assert ours.preemptions == theirs.preemptions > 0


@pytest.mark.parametrize(
    ("tenant", "prompt", "drafts_freely"),
    [("a", FREE, True), ("b", FREE, False), ("b", COPYING, True)],
)
def test_drafts_hardly_slow_another_tenant(tenant, prompt, drafts_freely):
    fake = drafting_engine(free_tokens=4)
    for _ in range(3):  # prices are learnt in the first rounds
        fake.runner.plans.clear()
        fake.add(COPYING, FairShare("a"), **LONG)
        fake.add(prompt, FairShare(tenant), do_sample=True, max_new_tokens=60)
        fake.drain()
    shared = [len(plan.token_ids) for plan in fake.runner.plans[1:] if len(plan.context_lens) == 2]
    assert (sum(shared) / len(shared) > 1.1 * fake.runner.free_tokens) == drafts_freely
    assert max(shared) > 2


def test_a_request_that_names_its_drafter_is_not_governed():
    counts = []
    for fake in drafting_engine(free_tokens=1), plain_engine(free_tokens=1):
        fake.run(COPYING, prompt_lookup_num_tokens=3, **LONG)
        counts.append((fake.engine.stats().steps, fake.engine.stats().drafted_tokens))
    assert counts == [(25, 75)] * 2


def test_one_stalled_step_is_forgotten():
    prices = DraftPrices()
    for num_drafted, seconds in [(0, 1.0), (0, 1.0), (4, 500.0)]:
        prices.observe(1, num_drafted, seconds)
    assert prices.slowdown(1, 4) > 4
    for _ in range(3000):
        prices.observe(1, 0, 1.0)
    assert prices.slowdown(1, 4) < 2
