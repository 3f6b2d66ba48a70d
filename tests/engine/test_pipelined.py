"""Several steps in flight keep every stage busy, and change no answer."""

import itertools
import os
import random

import pytest

from shoal.engine.cache.kinds import FULL, State, Window
from shoal.engine.scheduling.share import ONE_SHARE, FairShare
from tests.engine.fake_engine import FakeEngine
from tests.engine.test_engine import KINDS, SPECULATION

GROUPS = [(FULL, State(2)), (FULL,), (FULL, Window(6), State(1))]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHOAL_TEST_DRAWS", 3))))
def test_a_storm_changes_nothing(seed):
    rng, groups = random.Random(seed), GROUPS[seed % len(GROUPS)]
    quiet, stages = FakeEngine(groups=groups), rng.choice([2, 2, 3, 4])
    sizes = {"num_blocks": rng.randint(15, 20) * len(groups), "groups": groups}
    storm = FakeEngine(stages=stages, max_batch_tokens=rng.choice([5, 16, 64]), **sizes)
    shares = [ONE_SHARE, FairShare("other")][: rng.randint(1, 2)]
    stem, expected, cancelled = rng.choices(range(3, 9), k=24), {}, set()
    for options in rng.sample(KINDS, len(KINDS)):
        prompt = stem[: rng.randint(1, 24)]
        more = {"share": rng.choice(shares), "priority": rng.randint(0, 2)}
        request_id = storm.add(prompt, **options, **more, **rng.choice(SPECULATION))
        expected[request_id] = quiet.run(prompt, **options)
        for _ in range(rng.randint(0, 5)):
            storm.step()
        if rng.random() < 0.15:
            cancelled.add(victim := rng.choice(list(expected)))
            storm.engine.cancel(victim)
    storm.drain()
    for request_id in expected.keys() - cancelled:
        assert storm.outcome(request_id) == expected[request_id]
    assert storm.engine.stats().preemptions
    assert storm.runner.most_in_flight >= stages
    assert not storm.runner.in_flight


@pytest.mark.parametrize("stages", [2, 3])
def test_decodes_divide_evenly_among_the_steps_in_flight(stages):
    engine = FakeEngine(stages=stages)
    for index in range(12):
        engine.add([3 + index], max_new_tokens=30, ignore_eos=True)
    engine.drain()
    steady = engine.runner.plans[3 * stages : 20 * stages]
    assert {len(plan.token_ids) for plan in steady} == {12 // stages}


def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages():
    engine = FakeEngine(stages=3)
    engine.run(list(range(3, 203)), max_new_tokens=1)
    assert engine.runner.most_in_flight >= 3


def test_a_lone_stream_is_drafted_for():
    ticks = itertools.count()
    engine = FakeEngine(stages=2, clock=lambda: next(ticks))
    options = {"max_new_tokens": 60, "logit_bias": {70: 100}}
    assert engine.run([5, 6], **options) == FakeEngine().run([5, 6], **options)
    assert engine.engine.stats().accepted_tokens
