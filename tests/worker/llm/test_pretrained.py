"""`LLM.from_pretrained`, with what model cards pass."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from shoal.engine.errors import SetupError
from shoal.worker import LLM
from shoal.worker.llm.pretrained import engine_arguments, read_arguments

SMALL = {"num_blocks": 8, "threads": 1}
CARD = {
    "torch_dtype": torch.float32,
    "device_map": "auto",
    "trust_remote_code": True,
    "attn_implementation": "eager",
    "low_cpu_mem_usage": True,
    "quantization_config": None,
    "token": "hf_unused",
    "revision": "main",
}


def run_card(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    return model.eval().float().cpu().generate(**inputs, max_new_tokens=8).tolist()


def settings_for(folder, **given):
    return engine_arguments(folder, read_arguments(given)[0])


def test_a_model_card_runs_with_only_the_class_changed(tiny_llama):
    theirs = AutoModelForCausalLM.from_pretrained(tiny_llama, **CARD)
    with LLM.from_pretrained(tiny_llama, **CARD, **SMALL) as llm:
        assert run_card(llm, tiny_llama) == run_card(theirs, tiny_llama)
        assert llm.stats().total_blocks == 8
        assert llm.get_memory_footprint() == pytest.approx(theirs.get_memory_footprint(), rel=0.2)
        with pytest.raises(SetupError, match="dtype="):
            llm.half()


def test_a_subfolder_a_config_and_overrides_are_honoured(tiny_llama, model):
    folder = Path(tiny_llama)
    given = {
        "subfolder": folder.name,
        "config": AutoConfig.from_pretrained(folder, hidden_act="gelu"),
        "generation_config": GenerationConfig(suppress_tokens=list(range(100))),
    }
    theirs = AutoModelForCausalLM.from_pretrained(folder.parent, **given)
    theirs.model.norm.variance_epsilon = 0.5
    for layer in theirs.model.layers:
        layer.input_layernorm.variance_epsilon = 0.5
        layer.post_attention_layernorm.variance_epsilon = 0.5
    with LLM.from_pretrained(folder.parent, **given, rms_norm_eps=0.5, **SMALL) as llm:
        assert run_card(llm, folder) == run_card(theirs, folder) != run_card(model, folder)


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        ({"torch_dtype": "auto", "device_map": "balanced"}, {"dtype": "auto", "device": "auto"}),
        ({"torch_dtype": "float32", "dtype": "half"}, {"dtype": torch.float16}),
        ({"device_map": {"": 0}}, {"device": "cuda"}),
        ({"device_map": torch.device("cpu")}, {"device": "cpu"}),
        ({"tp_plan": "auto", "tp_size": 2}, {"tensor_parallel": 2}),
        ({"dtype": None, "trust_remote_code": None, "load_in_8bit": False, "config": None}, {}),
    ],
    ids=str,
)
def test_arguments_become_settings(given, settings):
    assert settings_for("any", **given) == {"model": "any", **settings}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"quantization_config": {"load_in_4bit": True}}, "quantization_config is not supported"),
        ({"tp_plan": {"lm_head": "colwise"}}, "tp_plan is not supported"),
        ({"device_map": "cuda:1"}, "device_map: .* on cuda:1"),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "device_map: .* on cpu, cuda:0"),
        ({"tensor_paralel": 2}, "did you mean 'tensor_parallel'"),
        ({"config": AutoConfig.for_model("gpt2")}, "config: .* llama"),
        ({"subfolder": "none"}, "subfolder: .* no folder 'none'"),
        ({"dtype": "int8"}, "dtype: "),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny_llama, given, cause):
    with pytest.raises(SetupError, match=cause):
        LLM.from_pretrained(tiny_llama, **given)


def test_the_hub_is_reached_as_the_caller_says(tmp_path):
    with pytest.raises(SetupError, match="local_files_only is set"):
        LLM.from_pretrained("org/model", cache_dir=tmp_path, local_files_only=True)
