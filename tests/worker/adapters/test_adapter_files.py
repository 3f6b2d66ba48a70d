"""Whatever an adapter's folder holds is honoured as PEFT would, or refused by name."""

import dataclasses
import shutil
from fractions import Fraction

import peft
import pytest
import torch
from safetensors.torch import load_file

from shoal.engine.errors import InvalidRequest, SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.adapters import config as adapter_config
from shoal.worker.adapters.sources import split_adapter
from tests.models import byte_tokenizer
from tests.worker.families import save_family
from tests.worker.lora import answers, assert_like_peft, edited, save_adapter

Q = "base_model.model.model.layers.0.self_attn.q_proj"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny.sources["a"], tmp_path / "copy")


@pytest.mark.parametrize(
    "config",
    [
        {
            "rank_pattern": {"k_proj": 7, r"layers\.1\..*": 2},
            "alpha_pattern": {"^model.layers.0.mlp.up_proj": 40},
        },
        {"target_modules": "all-linear", "exclude_modules": ["v_proj"], "lora_dropout": 0.5},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1], "lora_alpha": 30},
        {"target_modules": r".*\.0\.mlp\.\w+_proj", "init_lora_weights": "gaussian"},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_parameters": ["self_attn.o_proj.weight"], "alpha_pattern": {"weight": 20}},
        {"target_modules": ["o_proj"], "r": 200, "use_rslora": True},
    ],
    ids=str,
)
def test_what_is_honoured(llm, tiny, tmp_path, config):
    adapted = save_adapter(tmp_path, tiny.model, **config)
    llm.load_adapter("new", tmp_path)
    assert_like_peft(llm, {"new": adapted, None: tiny.model, "b": tiny.models["b"]})
    llm.unload_adapter("new")


def test_each_of_pefts_keys_has_been_thought_about():
    known = {*adapter_config.AdapterConfig.model_fields, *adapter_config._REFUSED}
    known |= {*adapter_config._WITHOUT_EFFECT.split(), "bias", "init_lora_weights"}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= known


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *dict.fromkeys(("use_dora", "lora_bias", "use_qalora", "from_next_year"), True).items(),
        ("modules_to_save", ["lm_head"]),
        ("trainable_token_indices", [0]),
        ("alora_invocation_tokens", [5]),
        ("layer_replication", [[0, 2]]),
        ("bias", "lora_only"),
        ("init_lora_weights", "pissa_niter_4"),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("r", 0),
        ("lora_alpha", float("nan")),
        ("rank_pattern", {"(": 3}),
        ("target_modules", ["q_proj"]),
        ("exclude_modules", ".*q_proj"),
        ("layers_to_transform", 1),
    ],
)
def test_keys_that_are_refused(llm, copy, key, value):
    with edited(copy) as (config, _):
        config["target_modules"] = [name.rpartition(".")[2] for name in config["target_modules"]]
        config[key] = value
    with pytest.raises(InvalidRequest, match=f"'bad' cannot be used.*{key}"):
        llm.load_adapter("bad", copy)
    assert "bad" not in llm.adapters


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{Q}.lora_A.weight", None, "q_proj' lacks its lora_A"),
        (f"{Q}.lora_A.weight", lambda x: x[:, 1:], "q_proj.*shapes"),
        (f"{Q}.lora_B.weight", lambda x: x * torch.inf, "q_proj.*finite"),
        (f"{Q}.lora_B.weight", lambda x: x.int(), "must be floats"),
        (f"{Q}.lora_magnitude_vector", lambda _: torch.ones(3), "lora_magnitude_vector"),
        (f"{Q}.base_layer.bias", lambda _: torch.ones(3), "bias' replaces"),
        (TABLE, lambda x: x + 0.01, "embed_tokens.*replaces"),
        (TABLE, lambda x: torch.cat([x, x[:1]]), "embed_tokens.*replaces"),
    ],
)
def test_tensors_that_are_refused(llm, copy, name, change, message):
    with edited(copy) as (_, tensors):
        old = tensors.pop(name, None)
        tensors |= {name: change(old)} if change else {}
    with pytest.raises(InvalidRequest, match=message):
        llm.load_adapter("bad", copy)


@pytest.mark.parametrize(
    ("module", "value", "message"),
    [
        ("model.layers.9.self_attn.q_proj", 0.0, "layers.9.*made for this model"),
        ("model.vision_tower.layers.0.q_proj", 1.0, "only the text decoder"),
        ("model.vision_tower.layers.0.q_proj", 0.0, None),
    ],
)
def test_modules_that_the_decoder_lacks(llm, copy, module, value, message):
    with edited(copy) as (config, tensors):
        config["target_modules"].append(module)
        tensors[f"base_model.model.{module}.lora_A.weight"] = torch.ones(3, 8)
        tensors[f"base_model.model.{module}.lora_B.weight"] = torch.full((8, 3), value)
    if message:
        with pytest.raises(InvalidRequest, match=message):
            llm.load_adapter("new", copy)
    else:
        llm.load_adapter("new", copy)
        assert answers(llm, ["new"]) == answers(llm, ["a"])
        llm.unload_adapter("new")


def test_the_digest_covers_the_arithmetic_and_nothing_else(llm, copy):
    def digest():
        return llm._engine.running.examine_adapter("x", str(copy)).digest

    with edited(copy) as (config, _):
        config |= {"lora_dropout": 0.3, "peft_version": "9", "from_next_year": None}
    weights = copy / "adapter_model.safetensors"
    torch.save(load_file(weights), copy / "adapter_model.bin")
    saved = weights.rename(copy / "aside")
    seen = [digest()]
    assert seen == [llm.adapters["a"]]
    saved.rename(weights)
    for change in {"use_rslora": True}, {"alpha_pattern": {"o_proj": 1}}, {}:
        with edited(copy) as (config, tensors):
            config |= change
            tensors[f"{Q}.lora_A.weight"][0, 0] += not change
        seen.append(digest())
    assert len(set(seen)) == 4


def test_broken_files(llm, copy):
    weights = copy / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InvalidRequest, match="not a whole safetensors file"):
        llm.load_adapter("bad", copy)
    weights.unlink()
    with pytest.raises(InvalidRequest, match="has no weights"):
        llm.load_adapter("bad", copy)
    torch.save({"x": Fraction(1, 2)}, copy / "adapter_model.bin")
    with pytest.raises(InvalidRequest, match="will not unpickle"):
        llm.load_adapter("bad", copy)
    for source, message in (copy.parent, "has no adapter_config"), (copy / "x", "not a folder"):
        with pytest.raises(InvalidRequest, match=message):
            llm.load_adapter("bad", source)


@pytest.mark.parametrize("is_beside", [False, True])
def test_a_folder_that_holds_one_is_served_with_it(llm, tiny, copy, is_beside):
    if is_beside:
        shutil.copytree(tiny.folder, copy, dirs_exist_ok=True)
    else:
        with edited(copy) as (config, _):
            config["base_model_name_or_path"] = str(tiny.folder)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "tuned {{ messages[0].content }}"
    tokenizer.save_pretrained(copy)
    with LLM(copy, threads=1, num_blocks=64, adapters={"b": tiny.sources["b"]}) as own:
        assert answers(own, [None, "b"]) == answers(llm, ["a", "b"])
        assert own.tokenizer.chat_template.startswith("tuned")
        assert own.system_fingerprint != llm.system_fingerprint


@pytest.mark.parametrize("base", [None, "/the/trainers/disk", "itself"])
def test_a_base_that_cannot_be_found(copy, base):
    with edited(copy) as (config, _):
        config["base_model_name_or_path"] = str(copy) if base == "itself" else base
    with pytest.raises(SetupError, match=r"base_model_name_or_path|do not stack"):
        split_adapter(EngineSettings(model=str(copy)))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("t5", {}, "not an encoder-decoder"),
        (None, {"max_adapters": 0}, "max_adapters is 0"),
        (None, {"adapter_memory": "1KiB"}, "adapter_memory is 1.0 KiB; raise that to 1MiB"),
    ],
)
def test_an_engine_that_cannot_take_it_does_not_start(tiny, tmp_path, family, settings, message):
    if family:
        save_family(tmp_path, family)
    folder, adapters = tmp_path if family else tiny.folder, {"a": tiny.sources["a"]}
    with pytest.raises(SetupError, match=message):
        LLM(folder, threads=1, num_blocks=64, adapters=adapters, **settings)
