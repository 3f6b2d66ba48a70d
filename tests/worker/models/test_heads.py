"""Draft heads: their logits against oracles, and answers that they leave unchanged."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.devices.openmp import torch_on_one_thread
from shoal.worker.forecast import forecast
from shoal.worker.loading.weights import weights_at_hand
from shoal.worker.ranks.group import RankGroup
from tests.worker.driver import random_tokens
from tests.worker.families import save_case, save_family
from tests.worker.heads import (
    always_drafting,
    assert_drafts_match,
    save_with_eagle3,
    save_with_last_layer_as_head,
    save_with_qwen_head,
)
from tests.worker.loading.edits import edit_config, edit_weights
from tests.worker.threads import ThreadRanks

SMALL = {"device": "cpu", "threads": 1, "block_size": 4, "num_blocks": 2048, "max_batch_tokens": 16}
PROMPTS = random_tokens([37, 3, 14], 259)
HEADS = {
    "glm4_moe": lambda folder: save_with_last_layer_as_head(folder, "glm4_moe"),
    "deepseek_v3": lambda folder: save_with_last_layer_as_head(folder, "deepseek_v3"),
    "glm4_moe_lite": lambda folder: save_with_last_layer_as_head(folder, "glm4_moe_lite"),
    "qwen3_5_text": lambda folder: save_with_qwen_head(folder, "qwen3_5_text"),
    "qwen3_5_moe_text": lambda folder: save_with_qwen_head(folder, "qwen3_5_moe_text"),
    "qwen3_next": lambda folder: save_with_qwen_head(folder, "qwen3_next"),
    "llama, SafeAILab": lambda folder: save_with_eagle3(folder, "llama"),
    "qwen3, SpecForge": lambda folder: save_with_eagle3(
        folder, "qwen3", fc_norm=True, eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2, 4]}
    ),
    "mistral, speculators": lambda folder: save_with_eagle3(
        folder,
        "mistral",
        "speculators",
        eagle_aux_hidden_state_layer_ids=[0, 3, 4],
        **dict.fromkeys(
            ["norm_before_residual", "norm_before_fc", "norm_output", "embed_requires_grad"], True
        ),
    ),
}


@pytest.fixture(autouse=True)
def _one_thread():
    """The oracles' tensors are tiny, and on a busy host more threads only wait for each other."""
    with torch_on_one_thread():
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By a head's name: the settings that load it, and its oracle."""
    made = {}

    def get(name):
        if name not in made:
            oracle = HEADS[name](folder := tmp_path_factory.mktemp("headed"))
            head = {"draft_head": str(folder / "head")} if (folder / "head").exists() else {}
            made[name] = SMALL | {"model": str(folder)} | head, oracle
        return made[name]

    return get


def start(settings, **changes):
    settings = settings | changes
    llm = LLM(settings.pop("model"), **settings)
    llm._engine.running.ranks.leader.pool.fill_(255)  # NaN, wherever nothing has been written
    return llm


def answers(llm, prompts=PROMPTS, **options):
    options = {"max_new_tokens": 24, "ignore_eos": True, "logprobs": 0} | options
    results = llm.generate_batch(prompts, progress_bar=False, **options)
    return [(each.token_ids, each.logprobs) for result in results for each in result.choices]


def plain_answers(settings, *arguments, **options):
    with start(settings, speculation="off", tensor_parallel=1) as llm:
        assert llm._engine.running.ranks.head is None
        return answers(llm, *arguments, **options)


def assert_drafts_well(llm):
    stats = llm.stats()
    assert stats.drafted_tokens / 6 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize("name", HEADS)
def test_drafts_match_the_oracle_through_chunks_and_roll_backs(saved, name):
    settings, oracle = saved(name)
    with always_drafting() as drafts, start(settings) as llm:
        assert answers(llm) == plain_answers(settings)
        assert_drafts_well(llm)
    assert_drafts_match(drafts, oracle)


def test_ranks_in_processes_draft_as_one_rank_does(saved):
    settings, oracle = saved("mistral, speculators")
    with always_drafting() as drafts, start(settings, tensor_parallel=2) as llm:
        assert answers(llm, max_new_tokens=12) == plain_answers(settings, max_new_tokens=12)
        assert_drafts_well(llm)
    assert_drafts_match(drafts, oracle)


@pytest.mark.parametrize("name", ["glm4_moe", "llama, SafeAILab"])
def test_the_kernels_in_plain_torch_draft_too_if_the_head_is_named(saved, monkeypatch, name):
    monkeypatch.setenv("SHOAL_KERNELS", "reference")
    settings, oracle = saved(name)
    with always_drafting() as drafts, start({"draft_head": "mtp"} | settings) as llm:
        answers(llm, max_new_tokens=8)
    assert_drafts_match(drafts, oracle)


@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_5_text"])
def test_a_prefix_hit_brings_the_head_s_kv_though_nobody_drafted_before(saved, name):
    settings, oracle = saved(name)
    with start(settings) as llm:
        with always_drafting(depth=0):
            ((reply, _),) = answers(llm, PROMPTS[:1])
        with always_drafting() as drafts:
            answers(llm, [PROMPTS[0] + reply + [5, 6]])
        assert llm.stats().cached_tokens == 60
    assert_drafts_match(drafts, oracle)


def test_drafts_are_as_good_after_preemption(saved):
    settings, oracle = saved("glm4_moe")
    prompts = random_tokens([9, 9, 9], 259)
    with always_drafting() as drafts, start(settings, num_blocks=40) as llm:
        assert answers(llm, prompts, max_new_tokens=70) == plain_answers(
            settings, prompts, max_new_tokens=70
        )
        assert llm.stats().preemptions
    assert_drafts_match(drafts[-4:], oracle)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.1, "top_k": 20, "seed": 3, "num_return_sequences": 2},
        {"guidance_scale": 1.1, "repetition_penalty": 1.01},
    ],
)
def test_forks_samples_and_guidance_keep_their_answers(saved, options):
    settings, _ = saved("glm4_moe")
    with always_drafting() as drafts, start(settings) as llm:
        assert answers(llm, **options) == plain_answers(settings, **options)
        assert_drafts_well(llm)
    assert all(row.isfinite().all() for *_, rows in drafts for row in rows)


def test_a_sampling_request_drafts_with_the_model_s_random_numbers(saved):
    """At this temperature the best token is seldom drawn, so no other way would be right."""
    settings, _ = saved("glm4_moe")
    with always_drafting(depth=1), start(settings) as llm:
        answers(llm, do_sample=True, temperature=100.0, top_k=0, seed=1)
        assert llm.stats().accepted_tokens > 0.8 * llm.stats().drafted_tokens


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "llama, SafeAILab"])
def test_a_head_drafts_in_int8_and_bfloat16(saved, name):
    settings = saved(name)[0] | {"quantization": "int8", "dtype": "bfloat16"}
    with always_drafting(), start(settings) as llm:
        assert answers(llm) == plain_answers(settings)
        assert_drafts_well(llm)


def test_a_head_that_is_always_wrong_is_seldom_run(saved, tmp_path, monkeypatch):
    settings, passes, run = saved("llama, SafeAILab")[0], [], RankGroup.draft_with_head
    shutil.copytree(settings["draft_head"], tmp_path / "head")
    edit_weights(tmp_path / "head", lambda tensors: tensors["lm_head.weight"].neg_())
    monkeypatch.setattr(RankGroup, "draft_with_head", lambda *a: passes.append(1) or run(*a))
    with always_drafting(depth=None), start(settings, draft_head=str(tmp_path / "head")) as llm:
        answers(llm, PROMPTS[:1], max_new_tokens=40)
        tried = len(passes)
        answers(llm, PROMPTS[:1], max_new_tokens=300)
    assert 0 < tried < len(passes) < 40


@pytest.mark.parametrize("name", ["glm4_moe", "mistral, speculators"])
def test_plan_counts_the_head(saved, name):
    settings = saved(name)[0]
    with_head, without = (
        forecast(EngineSettings(**settings, speculation=mode)) for mode in ("auto", "off")
    )
    folder = settings.get("draft_head", settings["model"])
    own = {
        name: shape
        for name, shape in weights_at_hand(Path(folder)).shapes.items()
        if "draft_head" in settings or name.startswith("model.layers.2.")
    }
    added = with_head.memory_plan.usage[0].weights - without.memory_plan.usage[0].weights
    shapes = list(own.values())
    if "draft_head" not in settings:  # an MTP head holds these twice, to write its KV cheaply
        shapes += [own[key] for key in own if key.endswith(("k_proj.weight", "v_proj.weight"))]
    assert added == pytest.approx(4 * sum(map(math.prod, shapes)), rel=0.03)
    assert len(with_head.blueprint.layout.places) == len(without.blueprint.layout.places) + 1
    with start(settings) as llm:
        assert llm._engine.running.ranks.memory_plan.usage == with_head.memory_plan.usage


def test_a_checkpoint_that_also_takes_images_has_its_head_found(saved, tmp_path):
    settings, oracle = saved("qwen3_5_text")
    folder = Path(shutil.copytree(settings["model"], tmp_path / "wrapped"))
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))

    def wrap(tensors):
        for name in list(tensors):
            inner = re.sub(r"^model\.(language_model\.)?", "model.language_model.", name)
            tensors[inner] = tensors.pop(name)

    edit_weights(folder, wrap)
    with always_drafting() as drafts, start(settings, model=str(folder)) as llm:
        assert llm._engine.running.ranks.leader.unused_note is None
        answers(llm, max_new_tokens=6)
    assert_drafts_match(drafts, oracle, most=2)


def test_a_config_may_name_a_head_that_the_files_lack(tmp_path):
    save_case(tmp_path, "glm4_moe", num_mtp_layers=1)
    assert ThreadRanks(tmp_path).ranks[0].head is None
    with pytest.raises(SetupError, match="no multi-token-prediction head"):
        ThreadRanks(tmp_path, draft_head="mtp")


def test_a_damaged_head_is_refused_with_the_way_round_it(saved, tmp_path):
    folder = Path(shutil.copytree(saved("glm4_moe")[0]["model"], tmp_path / "damaged"))
    edit_weights(folder, lambda tensors: tensors.pop("model.layers.2.hnorm.weight"))
    with pytest.raises(SetupError, match=r"hnorm.*--speculation off"):
        ThreadRanks(folder)
    assert ThreadRanks(folder, speculation="off").ranks[0].head is None


@pytest.mark.parametrize(
    ("config", "tensors", "reason"),
    [
        ({"hidden_size": 192}, {}, "states of size 192, and the model's are 96"),
        ({"vocab_size": 300}, {}, "for 300 tokens"),
        ({"num_hidden_layers": 2}, {}, "has 2 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 30]}, {}, "the model has 6"),
        ({"eagle_aux_hidden_state_layer_ids": "all"}, {}, "cannot read the config"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "not an EAGLE-3 head"),
        ({"speculators_model_type": "dflash"}, {}, "'dflash', not eagle3"),
        ({"model_type": "deepseek_v2"}, {}, "not llama or qwen3"),
        ({"rope_theta": None}, {}, "rope_theta is None"),
        ({"hidden_act": "relu"}, {}, "relu"),
        ({}, {"d2t": torch.full([240], 100)}, "d2t names a token"),
        ({}, {"fc.weight": torch.zeros(96, 192)}, "'fc.weight' has the shape"),
        ({}, {"norm.weight": torch.full([96], torch.nan)}, "NaN"),
        ({}, {"mask_hidden": torch.zeros(96)}, "no place for its 'mask_hidden'"),
    ],
)
def test_an_unsuitable_head_is_refused_with_the_reason(saved, tmp_path, config, tensors, reason):
    settings = saved("llama, SafeAILab")[0]
    head = Path(shutil.copytree(settings["draft_head"], tmp_path / "head"))
    edit_config(head, **config)
    edit_weights(head, lambda stored: stored.update(tensors))
    with pytest.raises(SetupError, match=reason) as raised:
        ThreadRanks(settings["model"], draft_head=str(head))
    assert "draft_head" in str(raised.value)


def test_a_whole_model_is_no_head_and_stock_modules_take_none(saved, tmp_path):
    settings = saved("llama, SafeAILab")[0]
    with pytest.raises(SetupError, match="belongs in assistant_models"):
        ThreadRanks(settings["model"], draft_head=settings["model"])
    save_family(tmp_path, "gpt_neox")
    with pytest.raises(SetupError, match="heads need the fused decoder"):
        ThreadRanks(tmp_path, draft_head=settings["draft_head"])
