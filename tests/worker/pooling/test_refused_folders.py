"""Folders that would load, and then give other vectors than their makers'."""

import json
import shutil

import pytest
import torch
from sentence_transformers.sentence_transformer.modules import Dense, Pooling

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.loading.checkpoint import Checkpoint
from tests.pooled_models import edit_json, save_embedder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_embedder(folder := tmp_path_factory.mktemp("saved"), "bert", Pooling(60), Dense(60, 8))
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "this.Tanh"}, "activation 'this.Tanh'"),
        ("2_Dense/config.json", {"in_features": 61}, "takes 61 numbers, and gets 60"),
        ("2_Dense/config.json", {"out_features": 9}, r"'2_Dense\.linear\.weight' has the shape"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("sentence_bert_config.json", {"query_expansion": {"length": 3}}, "'query_expansion'"),
        ("sentence_bert_config.json", {"config_args": {"pooling": 1}}, "'pooling'"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "'fill-mask'"),
        ("sentence_bert_config.json", {"max_seq_length": "many"}, "max_seq_length is 'many'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "'SparseEncoder'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "lost"}, "'lost'"),
        ("config.json", {"position_embedding_type": "relative_key"}, "'relative_key'"),
        ("config.json", {"hidden_act": "mish"}, "'mish'"),
        ("config.json", {"model_type": "albert"}, "albert model: it must be one of the encoders"),
    ],
)
def test_what_is_not_honoured_is_named(folder, name, changes, message):
    edit_json(folder / name, **changes)
    with pytest.raises(SetupError, match=message):
        LLM(folder, threads=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "sentence_transformers.models.LSTM"}, r"models\.LSTM' is not supported"),
        ({"type": "my_code.Dense"}, r"'my_code\.Dense' is not supported"),
        ({"path": "../2_Dense"}, "is not a module's folder"),
        ({"path": "3_Dense"}, r"3_Dense/config\.json"),
    ],
)
def test_a_module_that_is_not_known_is_named(folder, changes, message):
    *first, last = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*first, last | changes]))
    with pytest.raises(SetupError, match=message):
        LLM(folder, threads=1)


@pytest.mark.parametrize(
    "settings",
    [{"kv_cache_dtype": "fp8"}, {"max_model_len": 201}, {"adapters": {"a": "b"}}],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_cannot_apply_is_named(saved, settings):
    with pytest.raises(SetupError, match=next(iter(settings))):
        LLM(saved, threads=1, **settings)


def test_the_fingerprint_covers_the_modules(folder):
    def digests():
        return Checkpoint.open(EngineSettings(model=str(folder))).digests

    first = digests()
    edit_json(folder / "1_Pooling/config.json", pooling_mode="max")
    second = digests()
    Dense(60, 8, init_bias=torch.ones(8)).save(str(folder / "2_Dense"))
    assert first[0] != second[0]
    assert first[1] == second[1] != digests()[1]
