"""What is particular to Gemma 4. The tests of every fused family cover it too."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shoal.engine.cache.kinds import FULL
from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.models import draw_blueprint
from tests.worker.driver import Driver, assert_matches, ints, random_tokens
from tests.worker.families import save_case
from tests.worker.loading.edits import round_to_int8
from tests.worker.threads import ThreadRanks

CASES = ["gemma4", "gemma4_text"]
LARGE = {"num_attention_heads": 16, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
# Layers, of which every so many has full attention; and the elements of a token that those keep.
SIZES = {
    "E2B": (35, 5, {"num_key_value_heads": 1, "num_kv_shared_layers": 20}, 3 * 1024),
    "E4B": (42, 6, {"num_key_value_heads": 2, "num_kv_shared_layers": 18}, 4 * 2048),
    "26B": (30, 6, LARGE | {"num_key_value_heads": 8, "num_global_key_value_heads": 2}, 5 * 2048),
    "31B": (60, 6, LARGE | {"num_key_value_heads": 16, "num_global_key_value_heads": 4}, 10 * 4096),
}


def blueprint_of(layers, period, sizes):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    config = AutoConfig.for_model(
        "gemma4_text", num_hidden_layers=layers, layer_types=kinds * (layers // period), **sizes
    )
    return draw_blueprint(config, EngineSettings(model="none", dtype="bfloat16", device="cpu"))


@pytest.mark.parametrize("size", SIZES)
def test_blocks_are_nearly_full_and_shared_layers_take_none(size):
    layers, period, sizes, full = SIZES[size]
    blueprint = blueprint_of(layers, period, sizes)
    storing = layers - sizes.get("num_kv_shared_layers", 0)
    sliding = storing // period * (period - 1) * sizes["num_key_value_heads"] * 512
    groups, block = blueprint.context.groups, blueprint.footprint(0).per_slot // 2
    assert full <= block * groups.count(FULL) <= 1.2 * full
    assert sliding <= block * (len(groups) - groups.count(FULL)) <= 1.15 * sliding


def test_sharing_with_no_earlier_layer_is_refused():
    with pytest.raises(SetupError, match="num_kv_shared_layers"):
        blueprint_of(6, 6, {"num_kv_shared_layers": 2})


def test_rows_that_are_not_scored_may_skip_the_shared_layers(tmp_path):
    save_case(tmp_path, "gemma4")
    runner = ThreadRanks(tmp_path)
    plan = Driver(runner, random_tokens([30, 7], 259)).plan({0: range(30), 1: range(7)})
    every = runner.run(plan)
    for rows in [29, 36], [33, 3, 3], []:
        assert torch.equal(runner.run(replace(plan, scored_rows=ints(rows))), every[rows])


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_table_that_is_loaded_in_several_runs(tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("SHOAL_KERNELS", kernels)
    model = save_case(tmp_path, "gemma4", vocab_size=4160, vocab_size_per_layer_input=4160)
    assert_matches(ThreadRanks(tmp_path, 2), model, lengths=[30])


@pytest.mark.parametrize("case", CASES)
def test_int8(tmp_path, case):
    save_case(tmp_path, case)
    runner = ThreadRanks(tmp_path, quantization="int8")
    round_to_int8(tmp_path, unless="router.proj.weight")
    assert_matches(runner, AutoModelForCausalLM.from_pretrained(tmp_path), lengths=[12])


@pytest.mark.parametrize("case", CASES)
def test_leaving_after_some_layers(tmp_path, case):
    model, prompt = save_case(tmp_path, case), torch.tensor([[5, 6, 7]])
    with LLM(tmp_path, threads=1, num_blocks=32) as llm:
        ours = llm.generate(
            prompt, max_new_tokens=5, assistant_early_exit=1 + 2 * (case == "gemma4")
        )
    assert ours.tolist() == model.generate(prompt, max_new_tokens=5).tolist()
