"""Tenants on the real scheduler, with no model. Time is counted in tokens computed."""

import random
from collections import Counter

import pytest

from shoal.engine.cache.kinds import FULL, State
from shoal.engine.inputs import Inputs
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.policies import POLICIES
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Ticket
from shoal.engine.scheduling.share import FairShare
from tests.engine.paged_memory import check_integrity

HEAVY, LIGHT = FairShare("heavy"), FairShare("light")


class Replica:
    def __init__(self, num_blocks=4096, max_running=32, step_tokens=64, policy="fifo", state=0):
        groups = (FULL, State(state)) if state else (FULL,)
        capacity = Capacity(num_blocks, 4, num_blocks * 4, step_tokens, max_running, groups)
        self.scheduler = Scheduler(capacity, POLICIES[policy](), max_running=max_running)
        self.clock, self.served, self.first_token_at = 0, Counter(), {}
        self._random = random.Random(0)

    def send(self, share, prompt=8, output=1000, width=1, priority=0, prefix=()):
        ticket = Ticket(len(prefix) + prompt, output, priority, share, width)
        self.scheduler.add(ticket, Inputs([*prefix, *self._random.choices(range(999), k=prompt)]))
        return ticket

    def step(self):
        planned = self.scheduler.schedule()
        assert planned.chunks
        self.scheduler.advance(planned)
        self.clock += sum(chunk.end - chunk.start for chunk in planned.chunks)
        for chunk in planned.chunks:
            ticket, sequences = chunk.sequence.ticket, [chunk.sequence]
            self.served[ticket.share.name] += chunk.end - chunk.start
            if chunk.num_scored and ticket not in self.first_token_at:
                self.first_token_at[ticket] = self.clock
                sequences += [self.scheduler.fork(chunk.sequence) for _ in range(ticket.width - 1)]
            for sequence in sequences if chunk.num_scored else ():
                sequence.append(7)
                if len(sequence.token_ids) >= ticket.prompt_len + ticket.max_new_tokens:
                    self.scheduler.remove(sequence)

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def finish(self):
        for _ in range(20_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("a request starved")

    def wait_for_first_token(self, share, **request):
        began, ticket = self.clock, self.send(share, output=1, **request)
        for _ in range(500):
            self.step()
            if ticket in self.first_token_at:
                return self.clock - began
        raise AssertionError("it was kept out")


FLOODS = {
    "wide": [{"width": 16}] * 2,
    "very wide": [{"width": 128}] * 8,
    "many": [{}] * 300,
    "long prompts": [{"prompt": 3000}] * 5,
    "short prompts": [{"prompt": 3, "output": 2}] * 2000,
    "urgent": [{"priority": -(10**9)}] * 300,
    "filling the pool": [{"prompt": 500}] * 60,
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("flood", FLOODS)
def test_beside_a_flood_a_first_token_takes_at_most_twice_what_it_does_in_a_full_batch(
    flood, policy
):
    calm, flooded = Replica(policy=policy), Replica(policy=policy)
    for _ in range(31):
        calm.send(HEAVY)
    calm.run(10)
    usual = calm.wait_for_first_token(LIGHT, prompt=20)
    for request in FLOODS[flood]:
        flooded.send(HEAVY, **request)
    for steps in (1, 9, 20, 150):
        flooded.run(steps if flood != "short prompts" else min(steps, 9))
        assert flooded.wait_for_first_token(LIGHT, prompt=20) <= 2 * usual
    check_integrity(flooded.scheduler)


def test_recurrent_states_count_towards_a_tenants_share_of_the_pool():
    replica = Replica(num_blocks=2000, max_running=256, state=200)
    for _ in range(20):
        replica.send(HEAVY, output=100)
    replica.run(5)
    began = replica.scheduler.num_steps
    replica.wait_for_first_token(LIGHT, prompt=300)
    assert replica.scheduler.num_steps - began < 45


def test_with_no_keys_wide_calls_keep_no_other_call_out():
    replica = Replica()
    for name in "abcdef":
        replica.send(FairShare(name), width=16)
    replica.run(20)
    assert len(replica.scheduler.running) == 64
    assert replica.wait_for_first_token(FairShare("g"), width=2) <= 64


def test_a_wide_request_that_waits_holds_up_no_other_tenant_and_starts_in_the_end():
    replica = Replica()
    for _ in range(100):
        replica.send(HEAVY, output=60)
    wide = [replica.send(FairShare(name), width=64, output=10) for name in "abc"]
    replica.run(3)
    assert replica.wait_for_first_token(LIGHT) <= 2 * 64
    while not all(ticket in replica.first_token_at for ticket in wide):
        replica.send(HEAVY, output=60)
        replica.step()
        assert replica.scheduler.num_steps < 1000


@pytest.mark.parametrize("request_", [{"prompt": 200, "output": 4}, {"prompt": 4, "output": 40}])
def test_backlogged_tenants_are_served_by_their_weights(request_):
    replica = Replica()
    for share in FairShare("one"), FairShare("three", weight=3):
        for _ in range(600):
            replica.send(share, **request_)
    replica.run(500)
    assert replica.served["three"] / replica.served["one"] == pytest.approx(3, rel=0.15)


def test_priority_orders_a_tenants_own_requests_only():
    replica = Replica(max_running=1, policy="priority")
    late, early = (replica.send(HEAVY, output=3, priority=level) for level in (-5, -9))
    other = replica.send(LIGHT, output=3, priority=100)
    replica.finish()
    order = list(replica.first_token_at)
    assert order.index(early) < order.index(late)
    assert order.index(other) < order.index(late)


def test_equal_prompts_of_separate_calls_finish_in_turn_and_share_their_prefix():
    replica = Replica()
    tickets = [replica.send(FairShare(name), prompt=256, output=1) for name in "abcd"]
    replica.finish()
    assert [replica.first_token_at[ticket] for ticket in tickets] == [256, 512, 768, 1024]

    began = replica.clock
    for length, name in enumerate("abcd"):
        replica.send(FairShare(name), prompt=9 - length, output=1, prefix=range(400))
        replica.step()
    replica.finish()
    assert replica.clock - began == 400 + 9 + 8 + 7 + 6


def test_short_calls_do_not_starve_a_long_one():
    replica = Replica()
    long = replica.send(FairShare("long"), prompt=500, output=1)
    for number in range(200):
        replica.send(FairShare(str(number)), prompt=64, output=1)
        replica.step()
    assert replica.first_token_at[long] < 2500


@pytest.mark.parametrize("seed", range(60))
def test_every_request_of_random_tenants_ends_and_no_block_is_lost(seed):
    dice = random.Random(seed)
    blocks, most = dice.choice([16, 24, 200]), dice.choice([1, 2, 8])
    replica = Replica(blocks, most, dice.choice([1, 5, 64]), dice.choice(list(POLICIES)))
    shares = [FairShare(str(n), dice.choice([0.1, 1, 7])) for n in range(dice.choice([2, 3, 30]))]
    for _ in range(30):
        sizes = {"prompt": dice.randint(1, 20), "output": dice.randint(1, 20)}
        prefix = range(dice.choice([0, 0, 20]))
        width, priority = dice.choice([1, 1, 4]), dice.randint(-1, 1)
        replica.send(dice.choice(shares), width=width, priority=priority, prefix=prefix, **sizes)
        if dice.random() < 0.7:
            replica.step()
            check_integrity(replica.scheduler)
            assert replica.scheduler.num_running_requests <= most
    replica.finish()
    assert len(replica.first_token_at) == 30
    assert replica.scheduler.cache.pool.num_free == blocks
