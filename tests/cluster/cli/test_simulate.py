import json
from pathlib import Path

import pytest
from transformers import AutoConfig

from shoal.cluster.routing.policies import POLICIES
from shoal.cluster.simulator.cost import CostModel
from shoal.engine.scheduling.step_costs import Work
from tests.cluster.cli.test_plan import LLAMA_70B
from tests.models import TINY


@pytest.fixture
def trace(tmp_path):
    lines = [
        {"timestamp": 500 * i, "input_length": 1100, "output_length": 20, "hash_ids": [0, i % 3, i]}
        for i in range(30)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "trace.jsonl"


@pytest.fixture
def simulate(shoal, trace):
    AutoConfig.for_model("llama", **LLAMA_70B).save_pretrained("70b")

    def simulate(*flags):
        result = shoal("simulate", trace, "--routing=round-robin", "--json", *flags)
        assert result.status == 0, result
        report = json.loads(result.out)
        return report["results"][0], report["assumed"]

    return simulate


def test_every_policy_is_compared_in_a_table_and_a_plot(shoal, trace):
    result = shoal("simulate", trace, "--plot", "plot.svg")
    assert (result.status, result.err) == (0, "")
    assert result.out.splitlines()[2].split() == list(POLICIES)
    assert "First token p99 over time" in result.out
    assert "Model: a stand-in of 8B parameters" in result.out
    assert max(map(len, result.out.splitlines())) <= 80
    assert "one pooled cache" in Path("plot.svg").read_text()


def test_a_config_and_a_cost_model_are_followed_and_flags_beat_them(shoal, trace):
    Path("config").write_text(
        "model: ./m\nreplicas: 3\nrouting: round-robin\nmax_batch_tokens: 100"
    )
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
        ("--host-tokens=-1", "--host-tokens"),
        ("--speed=nan", "--speed"),
        ("--time-unit=weeks", "not one of s, ms"),
        ("--device-bandwidth=fast", "--device-bandwidth: 'fast' is not a size"),
        ("--device-tflops=0", "--device-tflops"),
    ],
)
def test_a_mistake_gets_one_line(shoal, trace, flag, message):
    assert shoal("simulate", trace, flag).failed_with(message)


def test_with_no_model_the_costs_are_the_documented_defaults(simulate):
    _, assumed = simulate()
    assert (assumed["model"], assumed["cache_tokens"]) == (None, 10**6)
    assert CostModel(**assumed["cost"]) == CostModel()


def test_costs_and_the_pool_follow_the_config_s_model(simulate, shoal):
    Path("config").write_text("model: ./70b\ntensor_parallel: 4")
    result, assumed = simulate("--config=config")
    assert assumed["cost"]["step_s"] == pytest.approx(2 * 70.55e9 / (4 * 2.3e12), rel=0.05)
    assert assumed["cost"]["token_s"] == pytest.approx(2 * 70.55e9 / (4 * 500e12), rel=0.05)
    assert assumed["cost"]["context_token_s"] == pytest.approx(327_680 / (4 * 2.3e12), rel=0.05)
    assert result["per_token_ms"]["p50"] == pytest.approx(15, rel=0.05)
    plan = shoal("plan", "./70b", "--tensor-parallel=4", "--device-memory=80GiB", "--json")
    assert assumed["cache_tokens"] == 16 * json.loads(plan.out)["num_blocks"]

    _, changed = simulate("--config=config", "--device-bandwidth=4.6TB/s")
    assert changed["cost"]["step_s"] == pytest.approx(assumed["cost"]["step_s"] / 2, rel=0.05)


def test_a_cpu_is_costed_as_one_and_a_short_context_is_pointed_out(simulate):
    config = LLAMA_70B | {"num_hidden_layers": 1, "max_position_embeddings": 1024}
    AutoConfig.for_model("llama", **config).save_pretrained("small")
    result, assumed = simulate("--model=./small", "--device=cpu")
    assert assumed["cost"]["step_s"] == pytest.approx(2 * 2.96e9 / 50e9, rel=0.05)
    assert (assumed["max_batch_tokens"], result["served"]) == (512, 30)
    assert "context of 1,024 tokens" in assumed["notes"][-1]


def test_a_model_that_does_not_fit_is_costed_and_said_not_to(simulate):
    _, assumed = simulate("--model=./70b")
    assert assumed["cost"]["step_s"] == 0.061
    assert any("would not start: not enough memory" in note for note in assumed["notes"])


def test_a_model_out_of_reach_is_simulated_by_the_stand_in_and_said_to_be(simulate):
    result, assumed = simulate("--model=./absent")
    assert (result, assumed["model"]) == (simulate()[0], None)
    assert "NOT ./absent" in assumed["notes"][0]


def test_a_step_reads_only_the_experts_that_its_tokens_use(simulate):
    sizes = TINY | {"num_local_experts": 8, "num_experts_per_tok": 2}
    AutoConfig.for_model("mixtral", **sizes).save_pretrained("mixture")
    cost = CostModel(**simulate("--model=./mixture")[1]["cost"])
    experts = 8 * 3 * sizes["hidden_size"] * sizes["intermediate_size"] * sizes["num_hidden_layers"]
    assert cost.experts_s == pytest.approx(2 * experts / 2.3e12, rel=0.05)
    assert cost.seconds(Work(3, 0, 3)) == pytest.approx(
        3 * (cost.step_s + cost.experts_s / 4 + cost.token_s)
    )

    Path("cost").write_text("step_s: 1")
    measured = simulate("--model=./mixture", "--cost=cost")[1]["cost"]
    assert (measured["step_s"], measured["experts_s"], measured["token_s"]) == (1, 0, cost.token_s)


def test_the_time_unit_is_followed_and_reported(simulate):
    result, assumed = simulate("--time-unit=s", "-n2")
    assert 500 < result["seconds"] < 501
    assert "Timestamps: read as seconds." in assumed["notes"]


def test_tiers_are_sized_as_a_server_sizes_them(simulate):
    assert simulate()[1]["host_tokens"] == 2 * 10**6
    Path("config").write_text("kv_offload: {memory: 1GiB, disk: 4GiB}")
    result, assumed = simulate("--config=config", "--cache-tokens=2k", "--network-bandwidth=1GB/s")
    assert (assumed["host_tokens"], assumed["disk_tokens"]) == (8192, 32768)
    assert assumed["cost"]["peer_token_s"] == 1.3e-4
    assert result["fetched_tokens"] > 0
