from types import SimpleNamespace

import pytest

from shoal.cluster.routing.autoscaling import (
    AutoscalingSettings,
    BlockDemandPolicy,
    Demand,
    desired_replicas,
)
from shoal.engine.messages import EngineStats

IDLE = Demand(0, 0)


def test_demand_is_held_and_queued_blocks():
    stats = EngineStats(100, 60, running=1, waiting=3, queued_blocks=110, longest_wait_s=2)
    assert Demand.of(stats) == (1.5, 2)


@pytest.mark.parametrize(
    ("demands", "open_requests", "expected"),
    [
        pytest.param([Demand(2.8, 0)], 4, 4, id="four huge requests"),
        pytest.param([Demand(0.2, 0.3)], 40, 1, id="forty tiny ones"),
        pytest.param([Demand(0.7, 0)] * 3, 9, 3, id="at the target"),
        pytest.param([Demand(0.1, 7.5)] * 4, 99, 6, id="blocks to spare but a queue"),
        pytest.param([Demand(0.1, 500)] * 4, 99, 8, id="a queue at most doubles"),
        pytest.param([Demand(0.1, 500), *[IDLE] * 3], 99, 3, id="one old queue adds nothing"),
        pytest.param([Demand(0.01, 0)] * 8, 8, 6, id="light load sheds a quarter"),
        pytest.param([Demand(0.01, 0)] * 2, 1, 1, id="light load reaches one"),
        pytest.param([IDLE] * 8, 0, 0, id="silence"),
        pytest.param([IDLE], 1, 1, id="a request on its way"),
        pytest.param([], 30, 1, id="waking"),
        pytest.param([], 0, 0, id="asleep"),
    ],
)
def test_desired_replicas(demands, open_requests, expected):
    assert desired_replicas(demands, open_requests, AutoscalingSettings()) == expected


def decide(reported, running, target):
    metrics = {
        name: {replica: getattr(demand, name) for replica, demand in reported.items()}
        for name in Demand._fields
    }
    context = SimpleNamespace(
        aggregated_metrics=metrics if reported else None,
        running_replicas=list(running),
        target_num_replicas=target,
        total_num_requests=0,
    )
    return BlockDemandPolicy(target_utilization=0.5)(context)[0]


def test_the_policy_counts_running_replicas_only():
    assert decide({"a": Demand(1.5, 0), "stopped": Demand(9, 0)}, running="a", target=1) == 3


def test_a_replica_that_has_not_reported_is_not_taken_for_idle():
    assert decide({}, running="", target=1) == 1
    assert decide({}, running="a", target=1) == 1
    assert decide({"a": IDLE}, running="ab", target=2) == 2
    assert decide({"a": IDLE, "b": IDLE}, running="ab", target=2) == 0
