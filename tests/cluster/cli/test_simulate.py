import json
from pathlib import Path

import pytest

from shoal.cluster.routing.policies import POLICIES


@pytest.fixture
def trace(tmp_path):
    lines = [
        {"timestamp": 500 * i, "input_length": 1100, "output_length": 20, "hash_ids": [0, i % 3, i]}
        for i in range(30)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "trace.jsonl"


def test_every_policy_is_compared_in_a_table_and_a_plot(shoal, trace):
    result = shoal("simulate", trace, "--plot", "plot.svg")
    assert (result.status, result.err) == (0, "")
    assert result.out.splitlines()[2].split() == list(POLICIES)
    assert "First token p99 over time" in result.out
    assert max(map(len, result.out.splitlines())) <= 80
    assert "one pooled cache" in Path("plot.svg").read_text()


def test_a_config_and_a_cost_model_are_followed_and_flags_beat_them(shoal, trace):
    Path("config").write_text("model: m\nreplicas: 3\nrouting: round-robin\nmax_batch_tokens: 100")
    Path("cost").write_text("step_s: 1\nstartup_s: 0")
    args = "simulate", trace, "--config=config", "--cost=cost", "--replicas=0:1", "-n1"

    [result] = json.loads(shoal(*args, "--json").out)["results"]

    assert (result["routing"], result["served"], result["peak_replicas"]) == ("round-robin", 1, 1)
    assert 11_000 < result["first_token_ms"]["p50"] < 14_000
    assert "Replicas ready over time" in shoal(*args).out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cache-tokens=lots", "200k or 1M"),
        ("--cache-tokens=1k", "no prompt of the trace fits"),
        ("--speed=nan", "--speed"),
    ],
)
def test_a_mistake_gets_one_line(shoal, trace, flag, message):
    assert shoal("simulate", trace, flag).failed_with(message)
