import pytest
from transformers import AutoModelForCausalLM

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks.group import RankGroup
from shoal.worker.startup import load_assistant
from tests.worker.driver import assert_matches
from tests.worker.families import save_family
from tests.worker.loading.edits import edit_config, edit_weights, open_folder
from tests.worker.threads import ThreadRanks

SETTINGS = EngineSettings(model="unused", device="cpu", threads=1, num_blocks=64)
REMOTE_CODE = """
from pathlib import Path
from transformers import GPT2Config, GPT2LMHeadModel

Path({witness!r}).touch()

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""
REMOTE_LLAMA = """
from transformers import LlamaForCausalLM

class Doubled(LlamaForCausalLM):
    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = 2 * output.logits
        return output
"""


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_shards_in_a_folder_with_spaces(tmp_path, family):
    model = save_family(tmp_path, family)
    model.save_pretrained(folder := tmp_path / "two words", max_shard_size="200KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_matches(ThreadRanks(folder, 2), model)
    assert open_folder(folder).tokenizer is None


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_head_that_differs_stays_apart_though_the_config_ties_it(tmp_path, family):
    model = save_family(tmp_path, family, tie_word_embeddings=False)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_matches(ThreadRanks(tmp_path), model)


def test_a_missing_or_misshapen_weight_is_named(folder):
    edit_weights(folder, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"))
    with pytest.raises(SetupError, match=r"lacks the weight 'model\.layers\.1\.mlp\.up_proj"):
        ThreadRanks(folder)
    edit_config(folder, intermediate_size=100)
    with pytest.raises(
        SetupError, match=r"shape \[136, 96\], but config\.json implies \[100, 96\]"
    ):
        ThreadRanks(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_cut_short_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(SetupError, match=name):
        open_folder(folder)


def test_generation_defaults_kept_in_an_older_config(folder):
    (folder / "generation_config.json").unlink()
    edit_config(folder, num_beams=3)
    defaults = open_folder(folder).generation_config
    assert (defaults.num_beams, defaults.eos_token_id) == (3, 2)


def test_remote_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    model, witness = save_family(tmp_path, "gpt2"), tmp_path / "ran"
    (tmp_path / "own.py").write_text(REMOTE_CODE.format(witness=str(witness)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(tmp_path, model_type="own", auto_map=classes)
    with pytest.raises(SetupError, match="--trust-remote-code"):
        ThreadRanks(tmp_path)
    assert not witness.exists()
    assert_matches(ThreadRanks(tmp_path, trust_remote_code=True), model)
    assert witness.exists()


def test_remote_code_replaces_a_family_that_the_config_names(folder, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "code"))
    (folder / "own.py").write_text(REMOTE_LLAMA)
    edit_config(folder, auto_map={"AutoModelForCausalLM": "own.Doubled"})
    assert ThreadRanks(folder).blueprint.name == "fused decoder"
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__name__ == "Doubled"
    assert_matches(ThreadRanks(folder, trust_remote_code=True), model)

    settings = SETTINGS.model_copy(update={"model": str(folder), "trust_remote_code": True})
    checkpoint = Checkpoint.open(settings)
    assistant = load_assistant(checkpoint, checkpoint, settings, threads=1)
    assert_matches(assistant._engine._runner, model)


def test_outputs_left_on_by_training_are_turned_off(tmp_path):
    model = save_family(tmp_path, "mixtral")
    names = ("output_router_logits", "output_attentions", "output_hidden_states")
    edit_config(tmp_path, return_dict=False, **dict.fromkeys(names, True))
    assert_matches(ThreadRanks(tmp_path), model)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neox"])
def test_a_model_in_memory_and_its_first_layers(tmp_path, family):
    model = save_family(tmp_path, family)
    checkpoint = Checkpoint.from_model(model)
    assert_matches(RankGroup(SETTINGS, checkpoint), model)
    shorter = checkpoint.with_layers(1)
    expected = AutoModelForCausalLM.from_pretrained(
        tmp_path, config=shorter.config, attn_implementation="eager"
    )
    assert_matches(RankGroup(SETTINGS, shorter), expected)
