"""A checkpoint that also takes images or sound serves text, with its own model's logits."""

import copy
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForMultimodalLM

from shoal.engine.errors import InvalidRequest
from shoal.worker import LLM
from shoal.worker.models.families import FAMILIES
from shoal.worker.models.text_decoders import WRAPPERS
from tests.models import TINY, byte_tokenizer
from tests.worker.driver import assert_matches
from tests.worker.families import CASES, perturb
from tests.worker.loading.edits import edit_weights
from tests.worker.threads import ThreadRanks

EXPERTS = {"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4}
EXPERTS |= {"num_experts_per_tok": 2, "moe_intermediate_size": 20}
DEPTHS = ("depth", "num_hidden_layers", "encoder_layers", "num_layers", "num_blocks")
WIDTHS = ("hidden_size", "embed_dim", "d_model", "intermediate_size", "encoder_ffn_dim")
HEADS = ("num_heads", "num_attention_heads", "num_key_value_heads", "encoder_attention_heads")
TOWER = dict.fromkeys(DEPTHS, 1) | dict.fromkeys(WIDTHS, 32) | dict.fromkeys(HEADS, 2)
TOWER |= {"out_hidden_size": TINY["hidden_size"], "num_filters": 1}
THINKERS = {"qwen2_5_omni": "qwen2_5_omni_thinker", "qwen3_omni_moe": "qwen3_omni_moe_thinker"}
# What some of them need besides, by part. The part "" is the whole.
PARTICULAR = {
    "fast_vlm": {"": {"vision_config": TOWER | {"model_type": "clip_vision_model"}}},  # not timm
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 96, "intermediate_size": 24}},
    "gemma4_unified": {"text_config": {"per_layer_config": {1: {"head_dim": 32}}}},
    "kimi_k25": {"text_config": CASES["deepseek_v3"] | {"num_key_value_heads": 6}},
    "qwen3_5": {"text_config": CASES["qwen3_5_text"]},
    "qwen3_5_moe": {"text_config": CASES["qwen3_5_moe_text"]},
    "ovis2": {"": {name: TINY[name] for name in ("hidden_size", "vocab_size")}},
}


def shrunk(config, sizes):
    fields = config.to_dict()
    fields.pop("layer_types", None)
    return fields | {name: value for name, value in sizes.items() if name in fields}


def tiny_config(model_type, is_tied):
    usual = AutoConfig.for_model(model_type)
    parts = {n: shrunk(getattr(usual, n), TOWER) for n in usual.sub_configs if getattr(usual, n)}
    text = shrunk(usual.text_config, EXPERTS) | TINY | {"tie_word_embeddings": is_tied}
    if re.search("_vl|4v|_omni|_ocr", text["model_type"]):
        rotated = 4 if "glm" in text["model_type"] else 8
        sections = {"mrope_section": [rotated - 2, 1, 1], "partial_rotary_factor": rotated / 8}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 300.0} | sections
    parts |= {"text_config": text, "tie_word_embeddings": is_tied}
    for name, changes in copy.deepcopy(PARTICULAR.get(model_type, {})).items():
        (parts[name] if name else parts).update(changes)
    return AutoConfig.for_model(model_type, **parts)


def save_wrapper(folder, model_type, is_tied=False):
    torch.manual_seed(0)
    config = tiny_config(THINKERS.get(model_type, model_type), is_tied)
    model = perturb(AutoModelForMultimodalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if model_type in THINKERS:  # the rest of such a model only speaks
        AutoConfig.for_model(model_type, thinker_config=config.to_dict()).save_pretrained(folder)
        edit_weights(folder, lambda x: x.update({f"thinker.{n}": x.pop(n) for n in list(x)}))
    return model


@pytest.mark.parametrize("model_type", sorted(WRAPPERS))
def test_logits_equal_those_of_the_whole_model(tmp_path, model_type):
    model = save_wrapper(tmp_path, model_type, is_tied=len(model_type) % 2 == 0)
    runner = ThreadRanks(tmp_path, 2)
    if runner.blueprint.name != "fused decoder":
        assert runner.blueprint.config.model_type not in FAMILIES
    assert_matches(runner, model)


@pytest.mark.parametrize("model_type", ["mistral3", "qwen2_5_vl", "qwen3_vl"])
def test_it_generates_on_the_fused_path(tmp_path, model_type):
    model, inputs = save_wrapper(tmp_path, model_type), torch.tensor([[5, 6, 7]])
    with LLM(tmp_path, threads=1, num_blocks=8) as llm:
        assert llm._engine.running.ranks.leader.blueprint.name == "fused decoder"
        ours = llm.generate(inputs, max_new_tokens=6)
        assert ours.tolist() == model.generate(inputs, max_new_tokens=6).tolist()
        wanted = {"output_hidden_states": True, "return_dict_in_generate": True}
        with pytest.raises(InvalidRequest, match="takes images or sound"):
            llm.generate(inputs, max_new_tokens=1, **wanted)


def test_experts_that_are_stored_transposed_as_qwen3_vl_s_are(tmp_path):
    def transpose(tensors):
        stacks = {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
        assert {x.shape[1:] for x in stacks.values()} == {(96, 40), (20, 96)}
        tensors |= stacks

    model = save_wrapper(tmp_path, "qwen3_vl_moe")
    edit_weights(tmp_path, transpose)
    assert_matches(ThreadRanks(tmp_path, 2), model, lengths=[12])
