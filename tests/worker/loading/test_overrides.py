"""The settings that correct a checkpoint: `hf_overrides` and `tokenizer`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from shoal.cluster.api.model import ServedModel
from shoal.cluster.config.model import Config
from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.forecast import forecast
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.commits import assistant_settings
from shoal.worker.loading.config import read_config
from shoal.worker.loading.fingerprint import FilesChanged
from tests.models import byte_tokenizer
from tests.worker.loading.edits import edit_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}
OLD_FILE = {"model_type": "llama", "rope_theta": 500.0}
NEW_FILE = {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
SCALED_FILES = [
    OLD_FILE | {"rope_scaling": LINEAR},
    NEW_FILE | {"rope_parameters": LINEAR | {"rope_theta": 500.0}},
]


def config_of(folder, saved, overrides):
    (folder / "config.json").write_text(json.dumps(saved))
    return read_config(folder, False, overrides)


def opened(model, **settings):
    """As a replica and a gateway read it."""
    config = Config(model=str(model), **settings)
    return Checkpoint.open(config.engine_settings()), ServedModel.load(config)


@pytest.fixture
def other_tokenizer(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained(tmp_path / "words")
    return tmp_path / "words"


@pytest.mark.parametrize("saved", [OLD_FILE, NEW_FILE, *SCALED_FILES])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_a_scaling_applies_in_any_spelling_and_keeps_the_base(tmp_path, saved, key, type_key):
    scaling = {type_key if name == "rope_type" else name: value for name, value in YARN.items()}
    rope = config_of(tmp_path, saved, {key: scaling}).rope_parameters
    assert rope.items() >= (YARN | {"rope_theta": 500.0}).items()


@pytest.mark.parametrize("saved", SCALED_FILES)
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_theta": 7.0}, LINEAR | {"rope_theta": 7.0}),
        ({"rope_scaling": {"factor": 3.0}}, LINEAR | {"factor": 3.0, "rope_theta": 500.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 500.0}),
    ],
)
def test_one_part_of_a_scaling_may_change(tmp_path, saved, overrides, rope):
    assert config_of(tmp_path, saved, overrides).rope_parameters == rope


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": YARN, "sliding_window": 9},
        {"text_config": {"rope_parameters": {"full_attention": YARN}, "sliding_window": 9}},
    ],
)
def test_overrides_reach_a_nested_text_model_and_its_kinds_of_layer(tmp_path, is_new, overrides):
    text = {"rope_theta": 500.0, "rope_scaling": LINEAR, "sliding_window": 5, "head_dim": 8}
    saved = {"model_type": "gemma3", "text_config": text}
    before = config_of(tmp_path, saved, {})
    after = config_of(tmp_path, before.to_dict() if is_new else saved, overrides).text_config
    assert (after.sliding_window, after.head_dim) == (9, 8)
    assert after.rope_parameters == before.text_config.rope_parameters | {
        "full_attention": YARN | {"rope_theta": 500.0}
    }


def test_every_rank_runs_the_overridden_model(tiny_llama, folder):
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_config(folder, rope_parameters=rope | YARN, hidden_act="gelu")
    edited, saved = (AutoModelForCausalLM.from_pretrained(path) for path in (folder, tiny_llama))
    inputs = torch.arange(3, 40)[None]
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_hidden_states": True}
    overrides = {"rope_scaling": YARN, "hidden_act": "gelu"}
    with LLM(
        tiny_llama, hf_overrides=overrides, tensor_parallel=2, threads=1, num_blocks=16
    ) as llm:
        ours = llm.generate(inputs, **options)
    expected = edited.generate(inputs, **options)
    assert ours.sequences.tolist() == expected.sequences.tolist()
    assert ours.sequences.tolist() != saved.generate(inputs, max_new_tokens=8).tolist()
    torch.testing.assert_close(ours.hidden_states[0][-1], expected.hidden_states[0][-1])


def test_gateways_replicas_and_plans_read_the_same_overrides(folder):
    (folder / "generation_config.json").unlink()
    overrides = {"max_position_embeddings": 77, "eos_token_id": 9}
    checkpoint, served = opened(folder, hf_overrides=overrides)
    assert checkpoint.generation_config.eos_token_id == served.defaults.saved.eos_token_id[0] == 9
    settings = EngineSettings(model=str(folder), hf_overrides=overrides, device="cpu")
    assert forecast(settings).memory_plan.capacity.max_model_len == 77


def test_each_correction_has_its_own_fingerprint_on_which_all_agree(tiny_llama, other_tokenizer):
    def digest(**settings):
        checkpoint, served = opened(tiny_llama, **settings)
        assert checkpoint.digests[0] == served.text_digest
        return served.text_digest

    both = digest(hf_overrides={"rope_theta": 7.0, "hidden_act": "gelu"})
    assert both == digest(hf_overrides={"hidden_act": "gelu", "rope_theta": 7.0})
    one, words = digest(hf_overrides={"rope_theta": 7.0}), digest(tokenizer=str(other_tokenizer))
    (other_tokenizer / "chat_template.jinja").write_text("{{ messages }}")
    assert len({digest(), both, one, words, digest(tokenizer=str(other_tokenizer))}) == 5


def test_another_tokenizer_brings_its_template_and_its_end(folder, other_tokenizer):
    (folder / "tokenizer.json").write_text("broken")
    checkpoint, served = opened(folder, tokenizer=str(other_tokenizer))
    for tokenizer in (checkpoint.tokenizer, served.vocabulary.tokenizer):
        assert tokenizer.chat_template == "{{ messages[0].content }}!"
    assert served.defaults.saved.eos_token_id == [2, 0]
    edit_config(other_tokenizer, "tokenizer_config.json", eos_token="</s>")
    with pytest.raises(FilesChanged):
        checkpoint.check_unchanged()


def test_a_lone_tokenizer_file_will_do(tiny_llama, other_tokenizer):
    (other_tokenizer / "tokenizer_config.json").unlink()
    checkpoint, _ = opened(tiny_llama, tokenizer=str(other_tokenizer))
    assert checkpoint.tokenizer.encode("hi") == byte_tokenizer().encode("hi")


@pytest.mark.parametrize(
    ("overrides", "tokenizer", "complaint"),
    [
        ({"auto_map": {"AutoConfig": "org/name--own.Config"}}, None, "--trust-remote-code"),
        ({"text_config": {"auto_map": {"AutoConfig": "own.Config"}}}, None, "--trust-remote-code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, None, "sequence-classification"),
        ({"transformers_weights": "other.bin"}, None, "chooses files"),
        ({"rope_scaling": "yarn"}, None, "rope_scaling must be a mapping"),
        ({"hidden_size": "wide"}, None, "with hf_overrides: .*hidden_size"),
        ({"vocab_size": 100}, "words", "has 259 tokens, and the model has only 100"),
        ({}, "absent", "the tokenizer .*absent' is not a folder"),
        ({}, ".", "has no tokenizer.json"),
    ],
)
def test_a_bad_correction_is_named(tiny_llama, other_tokenizer, overrides, tokenizer, complaint):
    path = tokenizer and str(other_tokenizer.parent / tokenizer)
    with pytest.raises(SetupError, match=complaint):
        opened(tiny_llama, hf_overrides=overrides, tokenizer=path)


def test_an_assistant_is_not_corrected_as_its_model_is():
    settings = EngineSettings(model="big", hf_overrides={"hidden_size": 9}, tokenizer="words")
    own = assistant_settings(settings, "small")
    assert (own.model, own.hf_overrides, own.tokenizer) == ("small", {}, None)
