"""Shares of a host and of GPUs, held against the memory plans that replicas would make."""

import itertools
import json
import random

import pytest
from transformers import AutoConfig

from shoal.cluster.cli import run
from shoal.cluster.config.model import Config
from shoal.cluster.sharing.hosts import share_host
from shoal.cluster.sharing.lineup import ListedModel
from shoal.cluster.sharing.planning import assign, settings_to_size
from shoal.engine.cache.memory_plan import GIB, Memory
from shoal.engine.cache.memory_shares import MemoryNeed, divide
from shoal.worker.forecast import forecast
from shoal.worker.needs import sizing_of

SHAPES = {  # width and layers
    "small": (512, 8),
    "medium": (2048, 16),
    "large": (4096, 32),
    "vast": (16384, 126),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    for name, (width, layers) in SHAPES.items():
        AutoConfig.for_model(
            "llama",
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=layers,
            num_attention_heads=width // 128,
            num_key_value_heads=4,
            max_position_embeddings=32768,
            dtype="bfloat16",
        ).save_pretrained(root / name)
    return root


def entries(folders, *shapes):
    shapes = [{"model": each} if isinstance(each, str) else each for each in shapes]
    return [
        each | {"model": str(folders / each["model"]), "served_model_name": f"m{index}"}
        for index, each in enumerate(shapes)
    ]


def lined_up(folders, shapes, gpus=None, **top):
    device = "cuda" if gpus else "cpu"
    server = Config(models=entries(folders, *shapes), device=device, **top)
    configs = server.each_model()
    sizings = {each.names[0]: sizing_of(settings_to_size(server, each)) for each in configs}
    return assign(server, [*map(ListedModel, configs)], sizings, gpus, Memory(24 * GIB, 24 * GIB))


def planned(model, config, free):
    plan = forecast(config.engine_settings(), free).memory_plan
    return plan.usage[0].total + model.need.beside_plan, plan.capacity


def test_shares_never_exceed_the_budget_and_a_refused_model_changes_none():
    draw = random.Random(0)
    for _ in range(300):
        needs = [MemoryNeed(*sorted(draw.choices(range(1, 999), k=3))) for _ in range(4)]
        copies, budget = draw.choices([1, 1, 2, 3], k=4), draw.randrange(4000)
        shares = divide(budget, needs, copies)
        assert sum(share * count for share, count in zip(shares, copies, strict=True)) <= budget
        assert all(n.least <= s <= n.wanted for n, s in zip(needs, shares, strict=True) if s)
        vast = MemoryNeed(5000, 5000, 5000)
        assert divide(budget, [vast, *needs], [1, *copies]) == [0, *shares]


@pytest.mark.parametrize("top", [{}, {"memory_fraction": 0.7}])
def test_in_any_order_of_waking_each_gets_the_same_plan_and_all_fit(folders, top):
    lineup = lined_up(folders, ["small", {"model": "medium", "replicas": "0:2"}, "vast"], **top)
    memory = Memory(12 * GIB, 12 * GIB)
    small, medium, vast = share_host(lineup, memory, [1, 2, 1])
    assert "not enough memory on this host" in vast.refusal
    replicas = [(lineup.models[0], small.config), *[(lineup.models[1], medium.config)] * 2]
    outcomes = set()
    for order in itertools.permutations(range(3)):
        free, capacities = memory.available, {}
        for index in order:
            taken, capacities[index] = planned(*replicas[index], free)
            free -= taken
        outcomes.add(tuple(capacities[index].num_blocks for index in range(3)))
        assert memory.available - free <= lineup.budget(memory, "cpu")
    assert len(outcomes) == 1
    assert memory.available - free > 0.95 * lineup.budget(memory, "cpu")


def test_an_embedder_takes_only_what_it_can_use(folders):
    AutoConfig.for_model("bert", architectures=["BertModel"]).save_pretrained(folders / "bert")
    lineup = lined_up(folders, ["bert", "medium"], memory_fraction=0.8)
    embedder, chat = share_host(lineup, Memory(20 * GIB, 20 * GIB), [1, 1])
    assert embedder.size < 2 * GIB < 14 * GIB < chat.size


def test_a_model_that_cannot_be_sized_gets_what_is_spare_or_says_why(folders):
    lineup = lined_up(folders, ["absent", "medium"])
    assert share_host(lineup, Memory(64 * GIB, 64 * GIB), [1, 1])[0].size > 32 * GIB
    absent, medium = share_host(lineup, Memory(4 * GIB, 4 * GIB), [1, 1])
    assert ("is not a folder" in absent.refusal, medium.refusal) == (True, None)


def parts(lineup):
    return [None if m.refusal else m.config.rank_resources["GPU"] for m in lineup.models]


def test_small_models_share_one_gpu_and_the_largest_keeps_its_own(folders):
    lineup = lined_up(folders, ["small", "vast", "large", "medium", "absent"], gpus=2)
    small, vast, large, medium, absent = parts(lineup)
    assert (vast, large, absent) == (None, 1, None)
    assert 0 < small < medium < small + medium <= 1
    sharers = [lineup.models[0], lineup.models[3]]
    assert sum(planned(m, m.config, 24 * GIB)[0] for m in sharers) <= 0.9 * 24 * GIB


def test_parts_of_several_gpus_are_equal_so_that_any_order_packs(folders):
    assert (
        parts(lined_up(folders, [{"model": "large", "quantization": "int8"}] * 4, gpus=2))
        == [0.5] * 4
    )


def test_ranks_of_one_replica_never_share_a_gpu(folders):
    shapes = [{"model": "small", "tensor_parallel": 2}, "small"]
    assert parts(lined_up(folders, shapes, gpus=2)) == [1, None]


def test_plan_shows_each_model_and_fails_if_one_would(folders, tmp_path, capsys):
    (path := tmp_path / "config.yaml").write_text(
        json.dumps({"models": entries(folders, "large", "small", "vast")})
    )
    flags = ["plan", "--config", str(path), "--device-memory", "24GiB"]
    assert run([*flags, "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    large, small, vast = result["models"]
    assert large["total"] + small["total"] <= result["budgets"]["cuda"]
    assert "not enough room on the GPUs" in vast["error"]
    assert run([*flags, "--device", "cpu"]) == 1
    assert "m2 would fail: not enough memory" in capsys.readouterr().out
    assert run([*flags, "m1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ranks"][0]["weights"] == small["weights"]
