"""A checkpoint that also takes images or sound serves text, with its own model's logits."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForMultimodalLM

from shoal.engine.errors import InvalidRequest
from shoal.worker import LLM
from shoal.worker.models.text_decoders import WRAPPERS
from tests.models import TINY, byte_tokenizer
from tests.worker.driver import assert_matches
from tests.worker.families import perturb
from tests.worker.threads import ThreadRanks

EXPERTS = {"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4}
EXPERTS |= {"num_experts_per_tok": 2, "moe_intermediate_size": 20}
DEPTHS = ("depth", "num_hidden_layers", "encoder_layers", "num_layers", "num_blocks")
WIDTHS = ("hidden_size", "embed_dim", "d_model", "intermediate_size", "encoder_ffn_dim")
HEADS = ("num_heads", "num_attention_heads", "num_key_value_heads", "encoder_attention_heads")
TOWER = dict.fromkeys(DEPTHS, 1) | dict.fromkeys(WIDTHS, 32) | dict.fromkeys(HEADS, 2)


def shrunk(config, sizes):
    fields = config.to_dict()
    fields.pop("layer_types", None)
    return fields | {name: value for name, value in sizes.items() if name in fields}


def save_wrapper(folder, model_type, is_tied=False):
    torch.manual_seed(0)
    usual = AutoConfig.for_model(model_type)
    parts = {n: shrunk(getattr(usual, n), TOWER) for n in usual.sub_configs if getattr(usual, n)}
    text = shrunk(usual.text_config, EXPERTS) | TINY | {"tie_word_embeddings": is_tied}
    if "_vl" in text["model_type"] or "4v" in text["model_type"]:
        rotated = 4 if "4v" in text["model_type"] else 8
        sections = {"mrope_section": [rotated - 2, 1, 1], "partial_rotary_factor": rotated / 8}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 300.0} | sections
    parts |= {"text_config": text, "tie_word_embeddings": is_tied}
    config = AutoConfig.for_model(model_type, **parts)
    auto = (
        AutoModelForMultimodalLM if hasattr(config, "audio_config") else AutoModelForImageTextToText
    )
    model = perturb(auto.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("model_type", sorted(WRAPPERS))
def test_logits_equal_those_of_the_whole_model(tmp_path, model_type):
    model = save_wrapper(tmp_path, model_type, is_tied=len(model_type) % 2 == 0)
    assert_matches(ThreadRanks(tmp_path, 2), model)


@pytest.mark.parametrize("model_type", ["mistral3", "qwen2_5_vl", "qwen3_vl"])
def test_it_generates_on_the_fused_path(tmp_path, model_type):
    model, inputs = save_wrapper(tmp_path, model_type), torch.tensor([[5, 6, 7]])
    with LLM(tmp_path, threads=1, num_blocks=8) as llm:
        assert llm._engine.running.ranks._leader().blueprint.name == "fused decoder"
        ours = llm.generate(inputs, max_new_tokens=6)
        assert ours.tolist() == model.generate(inputs, max_new_tokens=6).tolist()
        wanted = {"output_hidden_states": True, "return_dict_in_generate": True}
        with pytest.raises(InvalidRequest, match="takes images or sound"):
            llm.generate(inputs, max_new_tokens=1, **wanted)
