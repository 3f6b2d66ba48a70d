import json
import re

import pytest
from transformers import AutoConfig

from shoal.cluster.cli import run

GIB = 1 << 30
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(*flags, family="llama", config=LLAMA_70B):
        AutoConfig.for_model(family, **config).save_pretrained(tmp_path)
        status = run(["plan", str(tmp_path), "--device-memory", "80GiB", *flags])
        output = capsys.readouterr()
        return status, output.err if status else output.out

    return plan


def test_a_large_model_is_planned_from_its_config_alone(plan):
    result = json.loads(plan("--tensor-parallel", "4", "--json")[1])
    assert [(rank["query_heads"], rank["kv_heads"]) for rank in result["ranks"]] == [(16, 2)] * 4
    weights = sum(rank["weights"] for rank in result["ranks"])
    assert weights == pytest.approx(2 * 70_553_706_496, rel=1e-3)
    first = result["ranks"][0]
    assert first["kv"] == result["num_blocks"] * 16 * (80 * 2 * 2 * 128 * 2)
    assert first["total"] == pytest.approx(72 * GIB, rel=1e-3)
    assert result["full_length_requests"] == result["num_blocks"] * 16 // 131072 == 3


def test_stages_divide_the_layers_and_their_kv(plan):
    flags = ("--tensor-parallel", "2", "--pipeline-parallel", "2")
    result = json.loads(plan(*flags, "--pipeline-layers", "38,42", "--json")[1])
    ranks = result["ranks"]
    assert [(rank["stage"], rank["layers"]) for rank in ranks] == [(0, 38)] * 2 + [(1, 42)] * 2
    assert sum(rank["weights"] for rank in ranks) == pytest.approx(2 * 70_553_706_496, rel=1e-3)
    assert ranks[2]["kv"] == result["num_blocks"] * 16 * (42 * 2 * 4 * 128 * 2)
    assert re.search(r"^ +3 +1 +40 +32 +4 ", plan(*flags)[1], re.MULTILINE)


def test_the_table_shows_uneven_ranks(plan):
    status, text = plan("--tensor-parallel", "3")
    assert status == 0
    assert re.findall(r"^ +(\d) +(\d+) +(\d) ", text, re.MULTILINE) == [
        ("0", "24", "3"),
        ("1", "24", "3"),
        ("2", "16", "2"),
    ]
    assert "Full-length requests that fit: 1," in text


def test_a_stock_model_is_planned_without_weights_too(plan):
    flags = ("--tensor-parallel", "2", "--dtype", "bfloat16", "--json")
    ranks = json.loads(plan(*flags, family="mixtral", config={"hidden_act": "relu"})[1])["ranks"]
    assert [rank["kv_heads"] for rank in ranks] == [4, 4]
    assert sum(rank["weights"] for rank in ranks) == pytest.approx(2 * 46.7e9, rel=1e-2)


def test_a_mixture_s_experts_are_divided_among_the_ranks(plan):
    flags = ("--tensor-parallel", "3", "--dtype", "bfloat16", "--json")
    ranks = json.loads(plan(*flags, family="mixtral", config={})[1])["ranks"]
    assert [rank["weights"] for rank in ranks] == pytest.approx([2 * 46.7e9 / 3] * 3, rel=2e-2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "131.4 GiB of weights.*--tensor-parallel"),
        (["--block-size", "12"], "power of two"),
        (["--device-memory", "lots"], "not a size"),
    ],
)
def test_what_cannot_work_is_one_line(plan, flags, message):
    status, text = plan(*flags)
    assert status == 1
    assert re.fullmatch(f"shoal: .*{message}.*\n", text)


def test_overrides_and_vllms_values_shape_the_plan(shoal, tiny_llama):
    overrides = '{"max_position_embeddings": 4096, "num_key_value_heads": 1}'
    flags = ["--hf-overrides", overrides, "--max-model-len", "3K", "--dtype", "half", "--json"]
    plan = json.loads(shoal("plan", tiny_llama, *flags).out)
    assert (plan["max_model_len"], plan["dtype"]) == (3072, "float16")
    assert plan["ranks"][0]["kv_heads"] == 1
