"""What is particular to mixtures of experts. The tests of every fused family cover them too."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.forecast import forecast
from shoal.worker.kernels.bodies import Mixture
from shoal.worker.models.interface import Blueprint
from shoal.worker.models.sharding import Division
from tests.worker.driver import Driver, assert_matches, random_tokens
from tests.worker.families import save_case
from tests.worker.loading.edits import edit_config, edit_weights, open_folder, round_to_int8
from tests.worker.threads import ThreadRanks

PUBLISHED = {
    "mixtral": "model.layers.1.block_sparse_moe.experts.3.w2.weight",
    "minimax_m2": "model.layers.1.block_sparse_moe.e_score_correction_bias",
    "qwen3_moe": "model.layers.2.mlp.experts.6.up_proj.weight",
    "glm4_moe": "model.layers.1.mlp.experts.11.gate_proj.weight",
}
WITH_EVERY_BODY = {
    "deepseek_v3": {},
    "gemma4": {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2},
}


def mixtures(rank):
    bodies = (place(None) for _, place, *_ in rank.model._sublayers[1::2])
    return [body for body in bodies if isinstance(body, Mixture)]


@pytest.mark.parametrize("case", PUBLISHED)
def test_stacked_experts_load_as_the_published_ones_do(tmp_path, case):
    model = save_case(tmp_path / "apart", case)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert PUBLISHED[case] in open_folder(tmp_path / "apart").weights
    assert PUBLISHED[case] not in open_folder(tmp_path / "stacked").weights
    runner = ThreadRanks(tmp_path / "stacked", 2)
    assert runner.ranks[0].unused_note is None
    assert_matches(runner, model, lengths=[12])


@pytest.mark.parametrize("case", ["gpt_oss", "glm4_moe"])
def test_the_sums_over_ranks_that_gpus_use(tmp_path, monkeypatch, case):
    monkeypatch.setattr(Blueprint, "division", lambda self, rank: Division(rank, self.size, False))
    model, runner = save_case(tmp_path, case), ThreadRanks(tmp_path, 3)
    assert mixtures(runner.ranks[0])[0].widths is None
    assert_matches(runner, model, lengths=[12])


def test_a_rank_may_have_none_of_an_expert_s_columns(tmp_path):
    model = save_case(tmp_path, "glm4_moe", moe_intermediate_size=4)
    runner = ThreadRanks(tmp_path, 5)
    assert mixtures(runner.ranks[4])[0].gate_up.outputs == 0
    assert_matches(runner, model, lengths=[12])


def test_int8_rounds_the_experts_and_leaves_the_router(tmp_path):
    save_case(tmp_path, "mixtral")
    runners = [ThreadRanks(tmp_path, ranks, quantization="int8") for ranks in (1, 3)]
    one, three = (Driver(runner, random_tokens([12], 259)).logits()[0] for runner in runners)
    assert torch.equal(one, three)
    round_to_int8(tmp_path, unless="gate.weight")
    assert_matches(runners[0], AutoModelForCausalLM.from_pretrained(tmp_path))


def test_the_bias_that_decides_the_choice_is_not_rounded(tmp_path):
    bias = save_case(tmp_path, "glm4_moe").model.layers[1].mlp.gate.e_score_correction_bias
    (mixture,) = mixtures(ThreadRanks(tmp_path, dtype="bfloat16").ranks[0])
    assert torch.equal(mixture.rule.choice_bias, bias)
    assert not torch.equal(bias.bfloat16().float(), bias)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_plan_counts_the_bytes_that_are_loaded(tmp_path, monkeypatch, quantization):
    monkeypatch.setenv("SHOAL_KERNELS", "reference")
    save_case(tmp_path, "glm4_moe")
    runner = ThreadRanks(tmp_path, 3, quantization=quantization)
    plan = runner.blueprint.architecture.sublayers[-1].body
    for index, rank in enumerate(runner.ranks):
        (mixture,), needs = mixtures(rank), plan.needs(96, runner.blueprint.division(index))
        linears = (mixture.router, mixture.gate_up.linear, mixture.down.linear)
        matrices = sum(runner.blueprint.format.num_bytes(*shape[:2]) for shape in needs.matrices)
        loaded = sum(part.nbytes for linear in linears for part in linear.matrix.parts)
        assert needs.plain_bytes + matrices == loaded


def test_gpt_oss_120b_divides_its_kv_and_its_experts_among_four_gpus(tmp_path):
    AutoConfig.for_model("gpt_oss", dtype="bfloat16").save_pretrained(tmp_path)
    plan = forecast(EngineSettings(model=str(tmp_path), tensor_parallel=4), 80 << 30).memory_plan
    tokens = plan.capacity.num_blocks * plan.capacity.block_size
    assert {usage.kv for usage in plan.usage} == {tokens * 18 * 2 * (8 * 64 // 4) * 2}
    weights = [usage.weights for usage in plan.usage]
    assert max(weights) < 1.05 * min(weights)


def test_experts_with_no_width_are_refused(tmp_path):
    save_case(tmp_path, "gemma4_text")
    edit_config(tmp_path, moe_intermediate_size=None)
    with pytest.raises(SetupError, match="gives them no width"):
        ThreadRanks(tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    save_case(tmp_path, "mixtral")
    edit_weights(tmp_path, lambda tensors: tensors.pop(PUBLISHED["mixtral"]))
    with pytest.raises(SetupError, match=f"lacks the weight '{PUBLISHED['mixtral']}'"):
        ThreadRanks(tmp_path)


@pytest.mark.parametrize("case", WITH_EVERY_BODY)
def test_processes_that_share_memory_give_one_answer(tmp_path, case):
    """They run the library's own pass, whose gathers take several rounds for this prompt."""
    save_case(tmp_path, case, moe_intermediate_size=130, **WITH_EVERY_BODY[case])
    [prompt], seen = random_tokens([400], 259), []
    for ranks in (1, 3):
        with LLM(
            tmp_path, tensor_parallel=ranks, threads=1, num_blocks=128, max_batch_tokens=350
        ) as llm:
            options = {"temperature": 1, "seed": 1, "logprobs": 2}
            seen.append(
                llm.submit(prompt, max_new_tokens=8, ignore_eos=True, **options).result().logprobs
            )
    assert seen[0] == seen[1]
