"""What is particular to latent attention. The tests of every fused family cover it too."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.forecast import forecast
from shoal.worker.models import draw_blueprint
from shoal.worker.models.interface import Blueprint
from shoal.worker.models.sharding import Division
from tests.worker.driver import Driver, assert_matches, random_tokens
from tests.worker.families import save_case
from tests.worker.loading.edits import edit_config, edit_weights, round_to_int8
from tests.worker.threads import ThreadRanks

OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
SETTINGS = EngineSettings(model="none", dtype="float32", device="cpu")


@pytest.mark.parametrize("ranks", [1, 8])
def test_deepseek_v3_caches_576_elements_for_each_token_and_layer(tmp_path, ranks):
    AutoConfig.for_model("deepseek_v3", dtype="bfloat16").save_pretrained(tmp_path)
    plan = forecast(EngineSettings(model=str(tmp_path), tensor_parallel=ranks), 1 << 41).memory_plan
    tokens = plan.capacity.num_blocks * plan.capacity.block_size
    assert {usage.kv for usage in plan.usage} == {tokens * 61 * 576 * 2}
    assert sum(usage.weights for usage in plan.usage) == pytest.approx(2 * 671e9, rel=0.015)


def test_no_chunking_block_size_or_thread_count_changes_a_bit(tmp_path):
    def logits(chunk, **settings):
        runner = ThreadRanks(tmp_path, dtype="bfloat16", **settings)
        return Driver(runner, random_tokens([80], 259)).logits(chunk)[0]

    save_case(tmp_path, "deepseek_v3")
    whole = logits(80)
    assert torch.equal(logits(1, block_size=32, threads=2), whole)
    assert torch.equal(logits(7, block_size=8), whole)


def test_the_sums_over_ranks_that_gpus_use(tmp_path, monkeypatch):
    monkeypatch.setattr(Blueprint, "division", lambda self, rank: Division(rank, self.size, False))
    model = save_case(tmp_path, "deepseek_v3")
    assert_matches(ThreadRanks(tmp_path, 4), model, lengths=[12])


def test_int8(tmp_path):
    save_case(tmp_path, "deepseek_v3")
    runner = ThreadRanks(tmp_path, quantization="int8")
    round_to_int8(tmp_path, unless="gate.weight")
    assert_matches(runner, AutoModelForCausalLM.from_pretrained(tmp_path), lengths=[12])


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_a_checkpoint_as_its_makers_publish_it(tmp_path, model_type):
    """It names code of its own, spells YaRN the old way, and has a layer that predicts ahead."""

    def add_layer(tensors):
        last = {name: x for name, x in tensors.items() if ".layers.1." in name}
        tensors |= {name.replace("s.1.", "s.2.", 1): x.clone() for name, x in last.items()}
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(96, 192)
        assert "model.layers.2.mlp.experts.7.down_proj.weight" in tensors

    model, path = save_case(tmp_path, "deepseek_v3"), tmp_path / "config.json"
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    for name in "head_dim", "qk_head_dim", "rope_interleave", "num_mtp_layers":
        config.pop(name, None)
    config |= {"rope_theta": rope.pop("rope_theta"), "num_nextn_predict_layers": 1}
    path.write_text(json.dumps(config | {"rope_scaling": {"type": rope.pop("rope_type"), **rope}}))
    edit_config(tmp_path, model_type=model_type, auto_map=OWN_CODE)
    edit_weights(tmp_path, add_layer)
    # Kimi's tokenizer needs trust, which the override keeps from reaching the model.
    for trust in {}, {"trust_remote_code": True}:
        runner = ThreadRanks(tmp_path, **trust)
        assert (runner.blueprint.name, runner.ranks[0].unused_note) == ("fused decoder", None)
        assert_matches(runner, model, lengths=[12])


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"])
def test_sparse_attention_is_refused_by_name(model_type):
    with pytest.raises(SetupError, match=f"{model_type}.* layers need more than"):
        draw_blueprint(AutoConfig.for_model(model_type), SETTINGS)


def test_an_odd_latent_is_refused():
    with pytest.raises(SetupError, match="even, positive sizes, not 511 and 64"):
        draw_blueprint(AutoConfig.for_model("deepseek_v3", kv_lora_rank=511), SETTINGS)
