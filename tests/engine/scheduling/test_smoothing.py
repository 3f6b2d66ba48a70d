"""Steps are budgeted by time. The clock is a simulated device's, so nothing depends on the host."""

import random
from collections import deque

import pytest
from pydantic import ValidationError

from shoal.engine.images.placed import PlacedImage
from shoal.engine.inputs import Inputs
from shoal.engine.scheduling.sequence import Ticket
from shoal.engine.scheduling.share import FairShare
from shoal.engine.scheduling.smoothing import Smoothing
from shoal.engine.scheduling.step_costs import KnownCosts, LinearCosts, StepTimes, Work
from shoal.engine.settings import EngineSettings
from tests.engine.fake_engine import FakeEngine
from tests.engine.scheduling.test_scheduler import add, make, step

COSTS = LinearCosts(8e-3, 1e-4, 3e-4, 1e-6, 2e-7)


def smoothed(target, streams=8, **settings):
    scheduler = make(4096, 512, **settings)
    scheduler.smoothing = Smoothing(target, KnownCosts(COSTS))
    running = [add(scheduler, [index] * 5) for index in range(streams)]
    step(scheduler)
    return scheduler, running


def timed_step(scheduler):
    counts = step(scheduler)
    return counts, COSTS.seconds(
        Work.of_step((s.num_computed - n, s.num_computed) for s, n in counts.items())
    )


@pytest.mark.parametrize("policy", ["fifo", "prefill-first", "priority"])
@pytest.mark.parametrize("tenant", ["", "another"])
def test_chunks_shrink_as_their_context_grows_so_that_each_step_meets_the_target(policy, tenant):
    scheduler, streams = smoothed(0.1, policy=policy)
    long = add(scheduler, range(4000), priority=-1, share=FairShare(tenant))
    later = add(scheduler, [9] * 300, share=FairShare(tenant))
    sizes, seconds = [], []
    while later.is_prefilling:
        counts, step_s = timed_step(scheduler)
        assert counts.keys() >= set(streams)
        assert later not in counts or not long.is_prefilling
        sizes.append(counts[long])
        seconds.append(step_s)
    assert sizes[0] > 2 * sizes[-4]
    assert 0.09 < min(seconds[:-1]) <= max(seconds) <= 0.1


@pytest.mark.parametrize(("target", "streams"), [(0.01, 0), ("auto", 0), ("off", 8)])
def test_with_no_stream_or_no_target_a_prompt_fills_the_step(target, streams):
    scheduler, _ = smoothed(target, streams)
    prompt = add(scheduler, range(4000))
    assert step(scheduler)[prompt] == 512 - streams


@pytest.mark.parametrize(("streams", "least"), [(1, 16), (200, 50)])
def test_a_target_that_cannot_be_met_still_lets_prompts_through(streams, least):
    scheduler, _ = smoothed(1e-4, streams)
    while scheduler.waiting:
        step(scheduler)
    prompt = add(scheduler, range(1000))
    assert least <= step(scheduler)[prompt] < 2 * least


def test_auto_allows_twice_the_gap_of_the_batch_that_is_forming():
    seconds = {}
    for streams, prompts in [(2, 1), (100, 1), (2, 99)]:
        scheduler, _ = smoothed("auto", streams)
        for index in range(prompts):
            add(scheduler, [1000 + index] * 600)
        seconds[streams, prompts] = timed_step(scheduler)[1]
    usual_s = COSTS.seconds(Work.of_decoding(1, 101, 505))
    assert seconds[2, 1] == pytest.approx(0.04, rel=0.02)
    assert seconds[2, 99] == pytest.approx(2 * usual_s, rel=0.02)
    assert seconds[100, 1] == pytest.approx(2 * usual_s, rel=0.02)


def test_an_image_whose_tokens_attend_to_each_other_is_not_cut():
    scheduler, _ = smoothed(1e-4)
    image = PlacedImage(b"", b"", ((10, 200),), is_bidirectional=True)
    sequence = scheduler.add(Ticket(300, 1), Inputs([5] * 300, images=(image,)))
    assert scheduler.step_budget().reach(sequence, 10, 300) == 200


def test_the_fit_finds_the_costs_in_spite_of_noise_and_stalls():
    rng, times = random.Random(0), StepTimes()
    assert times.costs() is None
    for number in range(400):
        spans = [(at, at + 1) for at in rng.choices(range(500), k=rng.randint(1, 32))]
        if number % 3 == 0:
            spans.append((start := rng.randint(0, 4000), start + rng.randint(16, 512)))
        work = Work.of_step(spans)
        error = {0: 30, 1: 1e-3}.get(number % 50, rng.uniform(0.9, 1.1))
        times.observe(work, COSTS.seconds(work) * error)
    for spans in [(100, 101)] * 16, [(0, 200)], [(8000, 8050)]:
        work = Work.of_step(spans)
        assert times.costs().seconds(work) == pytest.approx(COSTS.seconds(work), rel=0.15)


def test_while_the_host_is_slow_chunks_are_shorter():
    scheduler, _ = smoothed(0.1)
    prompt, times, sizes = add(scheduler, range(4000)), StepTimes(), []
    for spans in [[(0, 1)], [(0, 300)], [(900, 1000)], [(9, 10)] * 8] * 30:
        times.observe(work := Work.of_step(spans), COSTS.seconds(work))
    times.costs()
    scheduler.smoothing = Smoothing(0.1, times)
    for slowdown in 1, 2, 1:
        for _ in range(2):
            times.observe(work, slowdown * COSTS.seconds(work))
        sizes.append(step(scheduler)[prompt])
    assert sizes[1] < 0.6 * min(sizes[0], sizes[2])


class TimedEngine(FakeEngine):
    """Its device takes `COSTS` for a step, and the host waits only where a real one would."""

    def __init__(self, target, stages=1, asynchronous=False):
        super().__init__(stages=stages, asynchronous=asynchronous, max_batch_tokens=96)
        self.now, self._free_at, self.steps, ends = 0.0, 0.0, [], deque()
        engine, runner, draws = self.engine, self.runner, self.engine._draws
        engine.times = StepTimes(lambda: self.now)
        engine.scheduler.smoothing = Smoothing(target, engine.times, stages=stages)
        plan, start, read = engine._plan, draws.start, draws.read

        def timed_plan(step):
            self.steps.append(COSTS.seconds(Work.of_step((c.start, c.end) for c in step.chunks)))
            self._free_at = max(self._free_at, self.now) + self.steps[-1]
            if stages > 1:
                ends.append(self._free_at)
            elif not asynchronous:
                self.now = self._free_at
            return plan(step)

        def after_oldest(work):
            def wait(*arguments):
                self.now = max(self.now, ends.popleft() if ends else 0)
                return work(*arguments)

            return wait

        engine._plan = timed_plan
        if stages > 1:
            runner.finish = after_oldest(runner.finish)
        elif asynchronous:
            draws.start = lambda: (ends.append(self._free_at), start())
            draws.read = after_oldest(read)


@pytest.mark.parametrize("kind", [{}, {"asynchronous": True}, {"stages": 2}], ids=str)
def test_an_engine_learns_its_costs_and_keeps_its_answers(kind):
    answers, longest, target = [], [], 0.015 * kind.get("stages", 1)
    for engine in TimedEngine("off", **kind), TimedEngine(target, **kind):
        rng = random.Random(0)
        ids = [engine.add([5, 6 + i], max_new_tokens=150, ignore_eos=True) for i in range(2)]
        for length in 30, 90, 60, 240:
            engine.steps.clear()
            ids.append(engine.add(rng.choices(range(3, 200), k=length), max_new_tokens=2))
            for _ in range(20):
                engine.step()
        longest.append(max(engine.steps))
        engine.drain()
        answers.append([*map(engine.outcome, ids)])
        assert 3e-4 < engine.engine.stats().prompt_token_s < 2e-3
    assert answers[0] == answers[1]
    assert 0.0135 < longest[1] < 0.0165 < longest[0]


def test_the_setting_takes_seconds_or_a_word_and_prefill_first_turns_auto_off():
    def wanted(**settings):
        return EngineSettings(model="m", **settings).wanted_gap_s

    assert [wanted(target_gap_s=each) for each in ("0.25", 1, False)] == [0.25, 1, "off"]
    assert (wanted(), wanted(scheduler="prefill-first")) == ("auto", "off")
    for wrong in 0, 100, "nan", "50ms", True, None, []:
        with pytest.raises(ValidationError, match="write auto, off, or up to 10 seconds"):
            wanted(target_gap_s=wrong)
