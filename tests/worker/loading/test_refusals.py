"""Checkpoints that would load and then answer as some other model."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from shoal.engine.errors import SetupError
from shoal.worker import LLM
from tests.models import TINY
from tests.worker.families import save_family
from tests.worker.loading.edits import edit_config, edit_weights


def load(folder, **settings):
    return LLM(folder, threads=1, num_blocks=16, **settings)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adapter_config.json", "adapter has no weights"),
        ("adapter_model.safetensors", "PEFT adapter"),
        ("modules.json", "no module that makes one vector"),
    ],
)
def test_files_beside_the_weights_are_not_ignored(folder, name, message):
    (folder / name).write_text("{}")
    with pytest.raises(SetupError, match=message):
        load(folder)


@pytest.mark.parametrize("architectures", [["LlamaForSequenceClassification"], None])
def test_a_classifier_does_not_chat(folder, architectures):
    config = AutoConfig.for_model("llama", **TINY, tie_word_embeddings=True)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    edit_config(folder, architectures=architectures)
    with pytest.raises(SetupError, match="classification model"):
        load(folder)


@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("llama", 2), ("gpt_neox", 1)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_tensor_is_named(tmp_path, family, ranks, value):
    state = save_family(tmp_path, family).state_dict()
    name = next(name for name in state if ".1.mlp" in name and name.endswith("weight"))
    edit_weights(tmp_path, lambda tensors: tensors[name][-1, -1:].fill_(value))
    with pytest.raises(SetupError, match=f"NaN or infinity in '{name}'"):
        load(tmp_path, tensor_parallel=ranks)


def test_an_infinite_bias_is_named(tmp_path):
    save_family(tmp_path, "qwen2")
    name = "model.layers.0.self_attn.q_proj.bias"
    edit_weights(tmp_path, lambda tensors: tensors[name][:1].fill_(-torch.inf))
    with pytest.raises(SetupError, match=name):
        load(tmp_path)


def test_the_config_may_name_the_weights(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    (folder / "model.safetensors").write_text("the base model")
    edit_config(folder, transformers_weights="tuned.safetensors")
    with load(folder) as llm:
        assert llm.submit("Hi", max_new_tokens=1).result().token_ids


def test_a_weight_that_the_dtype_cannot_hold_is_named(folder):
    edit_weights(folder, lambda tensors: tensors["model.norm.weight"].fill_(1e6))
    with pytest.raises(SetupError, match=r"too large for torch.float16 in 'model\.norm\.weight'"):
        load(folder, dtype="float16")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_layer_that_the_config_leaves_out_is_named(tmp_path, family):
    save_family(tmp_path, family)
    edit_config(tmp_path, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 1})
    with pytest.raises(SetupError, match=r"has no place for '\w+\.(layers|h)\.1\."):
        load(tmp_path)


def test_a_bias_that_the_config_leaves_out_is_named(folder):
    name = "model.layers.0.self_attn.q_proj.bias"
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(96)}))
    with pytest.raises(SetupError, match=name):
        load(folder)


def test_other_leftovers_are_named_and_do_no_harm(folder, caplog):
    extra = {"v_head.weight": torch.ones(1, 96), "model.rotary_emb.inv_freq": torch.ones(8)}
    edit_weights(folder, lambda tensors: tensors.update(extra))
    load(folder).close()
    assert "the model does not use 'v_head.weight'" in caplog.messages
