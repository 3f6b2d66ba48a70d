import random
from dataclasses import replace

import pytest

from shoal.cluster.routing.autoscaling import AutoscalingSettings
from shoal.cluster.simulator import replica
from shoal.cluster.simulator.cost import CostModel
from shoal.cluster.simulator.run import Simulation
from shoal.cluster.simulator.setup import Setup
from shoal.cluster.simulator.traces import TraceRequest

ONE = Setup(1, 1, num_blocks=1000, block_size=16, max_batch_tokens=512)
FREE = dict.fromkeys(CostModel.model_fields, 0)
SCALING = replace(
    ONE,
    max_replicas=4,
    autoscaling=AutoscalingSettings(upscale_delay_s=2, downscale_delay_s=10),
    cost=CostModel(step_s=0.02, startup_s=5),
)


def conversations(count, seed=0):
    """Each request opens a conversation, or adds to a recent one."""
    rng, trace = random.Random(seed), []
    for number in range(count):
        history = rng.choice(trace[-100:]).chunk_ids if trace and rng.random() < 0.5 else (0,)
        ids = history + tuple(range(20 * number + 1, 20 * number + rng.randint(2, 16)))
        trace.append(TraceRequest(number // 8 * 2.0, len(ids) * 512 + 9, rng.randint(1, 200), ids))
    return trace


def test_a_lone_request_takes_what_the_cost_model_says():
    cost = CostModel(**FREE | {"step_s": 0.1, "token_s": 0.001, "request_s": 0.05})
    outcome = Simulation([TraceRequest(0, 1200, 101)], replace(ONE, cost=cost)).run("round-robin")
    assert outcome.summary.first_token_ms.p50 == pytest.approx(3 * 100 + 1200 + 50)
    assert outcome.summary.per_token_ms.p50 == pytest.approx(101)


@pytest.mark.parametrize(("num_blocks", "preempts"), [(2000, False), (40, True)])
def test_skipping_over_decode_steps_changes_no_result(monkeypatch, num_blocks, preempts):
    rng = random.Random(1)
    arrivals = sorted(rng.uniform(0, 10) for _ in range(40))
    trace = [TraceRequest(at, rng.randint(1, 300), rng.randint(1, 200)) for at in arrivals]
    simulation = Simulation(trace, replace(ONE, num_blocks=num_blocks))

    quick = simulation.run("round-robin")
    monkeypatch.setattr(replica, "MAX_COAST_STEPS", 0)
    stepwise = simulation.run("round-robin")

    assert dict(quick.first_tokens) == pytest.approx(dict(stepwise.first_tokens))
    assert quick.summary == stepwise.summary
    assert bool(quick.summary.preemptions) == preempts


@pytest.mark.parametrize("block_size", [16, 512, 1024])
def test_prompts_share_blocks_only_as_far_as_their_ids_agree(block_size):
    prompts = [(1, 2, 3, 4), (1, 2, 5, 4), (6, 2, 3, 4)]
    trace = [TraceRequest(at, 2048, 1, ids) for at, ids in enumerate(prompts)]
    simulation = Simulation(trace, replace(ONE, block_size=block_size))
    assert simulation.run("round-robin").summary.hit_rate == simulation.pooled_hit_rate() == 0.1667


def test_the_default_policy_nears_one_pooled_cache_and_answers_sooner():
    simulation = Simulation(conversations(600), Setup(8, 8, 600, 512, 8192, fetches=False))
    default, counting = (simulation.run(name).summary for name in ("cache-aware", "least-requests"))
    assert default.hit_rate >= 0.9 * simulation.pooled_hit_rate() > 1.5 * counting.hit_rate
    assert default.first_token_ms.p99 <= counting.first_token_ms.p99


def test_with_host_tiers_and_peers_it_reaches_a_pooled_cache_of_their_size():
    trace, setup = conversations(400), Setup(8, 8, 60, 512, 8192, host_blocks=240)
    simulation = Simulation(trace, setup)
    joined = simulation.run("cache-aware").summary
    apart = Simulation(trace, replace(setup, fetches=False)).run("cache-aware").summary
    assert joined.hit_rate >= 0.95 * simulation.pooled_hit_rate()
    assert joined.hit_rate > apart.hit_rate
    assert min(joined.host_tokens, joined.fetched_tokens) > 0 == apart.fetched_tokens


@pytest.mark.parametrize(
    ("change", "counter", "expected_s"),
    [
        ({"host_blocks": 300}, "host_tokens", 1024 * 1e-4),
        ({"disk_blocks": 300}, "disk_tokens", 0.5 + 1024 * 2e-4),
        ({"min_replicas": 3, "max_replicas": 3}, "fetched_tokens", 0.5 + 1024 * 3e-4),
    ],
)
def test_a_prefix_from_a_tier_or_a_peer_takes_what_the_costs_say(change, counter, expected_s):
    copies = {"host_token_s": 1e-4, "disk_token_s": 2e-4, "peer_token_s": 3e-4, "fetch_s": 0.5}
    cost = CostModel(**FREE | copies | {"step_s": 0.001, "token_s": 0.01})
    prompts = [(1025, (1, 2)), (1100, (3, 4)), (1025, (1, 2))]
    trace = [TraceRequest(20 * i, length, 1, ids) for i, (length, ids) in enumerate(prompts)]
    outcome = Simulation(trace, replace(ONE, num_blocks=69, cost=cost, **change)).run("round-robin")
    assert getattr(outcome.summary, counter) == 1024
    assert outcome.first_tokens[2][1] == pytest.approx(expected_s + 0.011)


def test_a_new_replica_takes_over_part_of_a_queue_and_streams_with_their_kv():
    setup = replace(SCALING, max_replicas=2, num_blocks=2000, max_running=20)
    trace = [TraceRequest(0, 500, 1000)] * 26
    moved, left = (
        Simulation(trace, replace(setup, rebalances=on)).run("cache-aware").summary
        for on in (True, False)
    )
    assert (left.moves, moved.served, moved.hit_rate) == (0, 26, 0)
    assert moved.moves > 6
    assert moved.fetched_tokens > 500 * (moved.moves - 6)
    assert moved.first_token_ms.p99 < 0.7 * left.first_token_ms.p99


def test_long_prompts_are_refused_and_long_answers_clamped():
    trace = [TraceRequest(0, 100, 5), TraceRequest(0, 99, 10**9)]
    summary = Simulation(trace, replace(ONE, max_model_len=100)).run("cache-aware").summary
    assert (summary.served, summary.too_long, summary.per_token_ms) == (1, 1, None)


def test_a_full_queue_refuses_until_it_has_room_again():
    trace = [TraceRequest(0, 10, 5)] * 8 + [TraceRequest(9, 10, 5)]
    summary = Simulation(trace, replace(ONE, max_queued=5)).run("cache-aware").summary
    assert (summary.served, summary.refused) == (6, 3)


def test_it_scales_for_huge_requests_but_not_for_many_tiny_ones_and_returns_to_the_minimum():
    huge = [TraceRequest(0, 9000, 500)] * 4
    tiny = [TraceRequest(200, 20, 300)] * 40
    samples = Simulation([*huge, *tiny], SCALING).run("cache-aware").samples
    assert max(sample.replicas for sample in samples if sample.time_s < 100) == 4
    assert {sample.replicas for sample in samples if sample.time_s >= 100} == {1}


def test_requests_at_zero_replicas_wait_for_one_to_start_however_long_the_lull():
    trace = [TraceRequest(0, 10, 10), TraceRequest(10**8, 10, 10)]
    outcome = Simulation(trace, replace(SCALING, min_replicas=0)).run("cache-aware")
    assert all(5 < wait < 7 for _, wait in outcome.first_tokens)
    assert (outcome.summary.peak_replicas, outcome.summary.mean_replicas) == (1, 0)


def test_a_light_tenant_is_neither_delayed_nor_refused_by_a_flood():
    flood = [TraceRequest(0, 400, 200, (1,), "heavy") for _ in range(300)]
    light = [TraceRequest(1 + number, 40, 5, tenant="light") for number in range(10)]
    setup = replace(ONE, max_queued=100, max_running=16, cost=CostModel(step_s=0.02))
    tenants = Simulation(flood + light, setup).run("round-robin").summary.tenants
    assert (tenants["heavy"].refused, tenants["light"].refused) == (200, 0)
    assert tenants["light"].first_token_ms.p99 < tenants["heavy"].first_token_ms.p50 / 20


def test_a_prefill_replica_keeps_long_prompts_away_from_streams():
    trace = [TraceRequest(0, 20, 300), *(TraceRequest(at, 4000, 1) for at in (0.5, 1, 1.5))]
    setup = replace(ONE, cost=CostModel(token_s=1e-4))
    mixed = Simulation(trace, setup).run("cache-aware").summary
    setup = replace(setup, min_prefill_replicas=1, max_prefill_replicas=1)
    split = Simulation(trace, setup).run("cache-aware").summary
    assert (split.fetched_tokens, split.hit_rate) == (3 * 3984, 0)
    assert split.per_token_ms.p50 < 7.2 < 10 < mixed.per_token_ms.p50
    assert split.first_token_ms.p99 < 1.1 * mixed.first_token_ms.p99


def test_prefill_replicas_start_for_long_prompts_which_do_not_wait_for_them():
    trace = [TraceRequest(at, 1000, 1) for at in (0, 8)]
    outcome = Simulation(trace, replace(SCALING, max_prefill_replicas=1)).run("cache-aware")
    assert outcome.summary.fetched_tokens == 992
    assert outcome.summary.first_token_ms.p99 < 1000


def test_a_replica_that_is_scaled_down_hands_its_streams_over():
    trace = [TraceRequest(0, 9000, 400)] * 2 + [TraceRequest(12, 100, 3000)] * 3
    setup = replace(SCALING, max_replicas=2, rebalances=False)
    summary = Simulation(trace, setup).run("round-robin").summary
    assert summary.moves >= 1
    assert summary.fetched_tokens > 100
