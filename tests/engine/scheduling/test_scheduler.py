"""The real scheduler and pool, driven with no model."""

import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from shoal.engine.cache.kinds import FULL, Cross, State, Window
from shoal.engine.inputs import Inputs, block_hashes
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.policies import POLICIES, STEPS_PER_LEVEL, Priority, SchedulingPolicy
from shoal.engine.scheduling.scheduler import PATIENCE_STEPS, Scheduler
from shoal.engine.scheduling.sequence import Ticket
from shoal.engine.scheduling.smoothing import Smoothing
from shoal.engine.scheduling.step_costs import KnownCosts, LinearCosts
from tests.engine.paged_memory import PagedMemory, check_integrity, expected_digest

LAYOUTS = [
    (FULL,),
    (Window(6),),
    (Window(9), FULL, Window(4)),
    (FULL, Cross()),
    (FULL, State(3)),
    (FULL, Window(5), State(1)),
]


def make(num_blocks=64, max_batch_tokens=32, policy="fifo", groups=LAYOUTS[0], **settings):
    capacity = Capacity(num_blocks, 4, num_blocks * 4, max_batch_tokens, max_batch_tokens, groups)
    return Scheduler(capacity, POLICIES.get(policy, policy)(), **settings)


def add(scheduler, token_ids, cache_salt=None, **ticket):
    return scheduler.add(
        Ticket(len(token_ids), 100, **ticket), Inputs(list(token_ids), salt=cache_salt)
    )


def step(scheduler):
    """Run one step, give each scored sequence a token, and return each one's token count."""
    planned = scheduler.schedule()
    scheduler.advance(planned)
    for chunk in planned.chunks:
        if chunk.num_scored:
            chunk.sequence.append(7)
    check_integrity(scheduler)
    return {chunk.sequence: chunk.end - chunk.start for chunk in planned.chunks}


@pytest.mark.parametrize("seed", range(150))
def test_random_traffic_reads_the_right_kv_and_loses_no_block(seed):
    rng = random.Random(seed)
    groups = LAYOUTS[seed % len(LAYOUTS)]
    has_encoder = Cross() in groups
    budget = rng.choice([8, 13, 64] if has_encoder else [1, 3, 13, 64])
    capacity = Capacity(0, 4, 48, budget, rng.choice([1, 4, 64]), groups)
    smallest = capacity.blocks_for(48, 7 * has_encoder)
    capacity = replace(capacity, num_blocks=smallest + rng.choice([0, 3, 60]))
    max_running = rng.choice([1, 3, 64])
    scheduler = Scheduler(
        capacity,
        rng.choice(list(POLICIES.values()))(),
        max_running=max_running,
        admission_margin=rng.choice([0, 0.3]),
        prefix_caching=rng.random() < 0.85,
    )
    if seed % 5 < 2:  # every prompt token costs more than the target allows
        scheduler.smoothing = Smoothing(1, KnownCosts(LinearCosts(1, 1, 1, 0, 0)))
    memory, stems = PagedMemory(capacity), [rng.choices(range(3), k=30) for _ in range(2)]
    goal, ended, to_come = {}, Counter(), 14

    def end(sequence):
        scheduler.remove(sequence)
        del goal[sequence]
        ended[sequence] += 1

    for _ in range(20_000):
        while to_come and rng.random() < 0.4:
            to_come -= 1
            prompt = rng.choice(stems)[: rng.randint(1, 30)] + rng.choices(
                range(3), k=rng.randint(0, 4)
            )
            ticket, salt = Ticket(len(prompt), 9, rng.randint(0, 2)), rng.choice([None, None, "a"])
            source = rng.choice([[1], [1, 2, 0, 0, 2, 1, 1]]) if has_encoder else []
            goal[scheduler.add(ticket, Inputs(prompt, source, salt))] = len(prompt) + rng.randint(
                1, 9
            )
        if goal and rng.random() < 0.01:
            end(rng.choice(list(goal)))
        if not goal and not to_come:
            break
        planned = scheduler.schedule()
        assert planned.chunks or not goal, "work is waiting, yet the step is empty"
        assert scheduler.num_running_requests <= max_running
        digests = iter(memory.run(planned.plan()) if planned.chunks else [])
        scheduler.advance(planned)
        for chunk in planned.chunks:
            sequence, stop, num_scored = chunk.sequence, chunk.end, chunk.num_scored
            for length in range(stop - num_scored + 1, stop + 1):
                expected = expected_digest(
                    groups, sequence.token_ids[:length], sequence.inputs.attached_ids
                )
                assert next(digests) == expected
            if sequence.wants_step:
                continue
            sequence.keep_tentative(rng.randint(0, sequence.num_tentative))
            if len(sequence.token_ids) >= goal[sequence]:
                end(sequence)
                continue
            if rng.random() < 0.1 and len(goal) < 20:
                twin = scheduler.fork(sequence)
                goal[twin] = goal[sequence]
                twin.append(rng.randrange(3))
            sequence.append(rng.randrange(3))
            sequence.extend_tentatively(rng.choices(range(3), k=rng.choice([0, 0, 4])))
        check_integrity(scheduler)
    assert not goal, "a sequence starved"
    assert set(ended.values()) == {1}
    assert scheduler.cache.pool.num_free == capacity.num_blocks


def test_a_step_mixes_decodes_with_a_chunk_of_a_prompt():
    scheduler = make(max_batch_tokens=8)
    first = add(scheduler, [1, 2, 3])
    step(scheduler)
    second = add(scheduler, range(20))
    assert list(step(scheduler).items()) == [(first, 1), (second, 7)]


def test_prefill_first_puts_a_new_prompt_before_running_decodes():
    scheduler = make(max_batch_tokens=8, policy="prefill-first")
    first = add(scheduler, [1, 2, 3])
    step(scheduler)
    second = add(scheduler, range(20))
    assert [step(scheduler) for _ in range(3)] == [{second: 8}, {second: 8}, {second: 4, first: 1}]


def test_endless_prompts_do_not_starve_a_decode():
    scheduler = make(max_batch_tokens=8, policy="prefill-first", prefix_caching=False)
    decoding = add(scheduler, [1])
    step(scheduler)
    for _ in range(PATIENCE_STEPS + 1):
        prompt = add(scheduler, range(8))
        step(scheduler)
        scheduler.remove(prompt)
    assert len(decoding.token_ids) == 3


def test_under_the_priority_policy_an_urgent_prompt_goes_before_decodes():
    scheduler = make(policy="priority", max_batch_tokens=8)
    add(scheduler, [1], priority=5)
    step(scheduler)
    urgent = add(scheduler, range(20), priority=0)
    assert step(scheduler) == {urgent: 8}


def test_under_fifo_an_urgent_request_heads_the_queue_and_displaces_no_decode():
    scheduler = make(max_running=1)
    running = add(scheduler, [1])
    step(scheduler)
    add(scheduler, [2])
    urgent = add(scheduler, [3], priority=-1)
    assert step(scheduler) == {running: 1}
    scheduler.remove(running)
    assert step(scheduler) == {urgent: 1}


def test_an_urgent_request_takes_the_place_of_a_running_one():
    scheduler = make(policy="priority", max_running=1)
    add(scheduler, range(9), priority=5)
    step(scheduler)
    urgent = add(scheduler, [1, 2], priority=0)
    assert step(scheduler) == {urgent: 2}


def test_waiting_improves_a_priority():
    old = Ticket(1, 1, priority=1, arrival_step=0)
    new = Ticket(1, 1, priority=0, arrival_step=STEPS_PER_LEVEL + 1)
    assert Priority().rank(old) < Priority().rank(new)


def test_a_policy_is_a_sort_key():
    class ShortestFirst(SchedulingPolicy):
        def rank(self, ticket):
            return ticket.prompt_len

        def turn(self, rank, prefilling):
            return rank + 1000 * prefilling

    scheduler = make(max_batch_tokens=3, policy=ShortestFirst)
    add(scheduler, range(9))
    short = add(scheduler, [5, 5, 5])
    assert step(scheduler) == {short: 3}


def test_admission_leaves_the_margin_free_unless_nothing_runs():
    scheduler = make(num_blocks=10, max_batch_tokens=64, admission_margin=0.5)
    first, second = add(scheduler, range(13)), add(scheduler, range(100, 125))
    assert step(scheduler) == {first: 13}
    scheduler.remove(first)
    assert step(scheduler) == {second: 25}


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler = make()
    sequences = [add(scheduler, [*range(80), 100 + i]) for i in range(5)]
    prompt_tokens = 0
    while any(sequence.num_computed < 81 for sequence in sequences):
        prompt_tokens += sum(n for s, n in step(scheduler).items() if s.num_computed <= 81)
    assert prompt_tokens == 80 + 5


@pytest.mark.parametrize(
    ("prompt", "salt", "hit"),
    [
        (range(11), None, 8),
        (range(12), None, 8),  # the last token is computed again, for its logits
        (range(13), None, 12),
        ([9, 9, 9, 9, 4, 5, 6, 7, 8], None, 0),  # an equal second block behind another first one
        (range(13), "tenant", 0),
    ],
)
def test_prefix_hits(prompt, salt, hit):
    scheduler = make()
    first = add(scheduler, range(16))
    step(scheduler)
    scheduler.remove(first)
    second = add(scheduler, prompt, cache_salt=salt)
    step(scheduler)
    assert second.ticket.cached_tokens == hit


def test_eviction_takes_the_tail_of_the_least_recent_prompt_and_the_journal_follows():
    scheduler = make(num_blocks=6)
    journal, old, recent, new = scheduler.cache.pool.journal, [1] * 12, [2] * 8, [3] * 8
    for prompt in (old, recent, new):
        journal.take_changes()
        sequence = add(scheduler, prompt)
        step(scheduler)
        scheduler.remove(sequence)
    added, removed, _ = journal.take_changes()
    assert (set(added), removed) == (
        set(block_hashes(Inputs(new), 4)),
        block_hashes(Inputs(old), 4)[2:],
    )
    assert len(journal.take_changes(full=True)[0]) == 6


def test_a_window_gives_its_old_blocks_back():
    scheduler = make(groups=(Window(8),))
    add(scheduler, [1])
    for _ in range(100):
        step(scheduler)
    assert scheduler.cache.pool.num_free >= 64 - 3


def test_the_scheduler_needs_no_torch():
    code = "import sys, shoal.engine.scheduling.scheduler, shoal.engine.cache.memory_plan\n"
    code += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
