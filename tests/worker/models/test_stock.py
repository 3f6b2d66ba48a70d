import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.models.gpt_neox import modeling_gpt_neox

from shoal.engine.cache.kinds import FULL, Window
from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.models import draw_blueprint
from tests.models import TINY
from tests.worker.driver import Driver, assert_matches, expected_logits, random_tokens
from tests.worker.families import WINDOWS, save_family
from tests.worker.threads import ThreadRanks

FAMILIES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"num_key_value_heads": 6},
    "phi3": {"sliding_window": 9},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": WINDOWS,
    "olmo2": {},
    "mixtral": {"num_local_experts": 4, "sliding_window": 9},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20},
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},  # it has sinks
}


@pytest.fixture(autouse=True)
def _no_fused_path(monkeypatch):
    """Some of these families have one. Their variants and their relatives come here."""
    monkeypatch.setattr("shoal.worker.models.architecture_of", lambda config: None)


def blueprint(model_type, ranks=1, **overrides):
    settings = EngineSettings(model="none", dtype="float32", device="cpu", tensor_parallel=ranks)
    return draw_blueprint(AutoConfig.for_model(model_type, **(TINY | overrides)), settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_transformers_at_one_two_and_three_ranks(tmp_path, family):
    model = save_family(tmp_path, family, **FAMILIES[family])
    for ranks in (1, 2, 3):
        assert_matches(ThreadRanks(tmp_path, ranks), model)


def test_kv_heads_are_replicated_when_ranks_outnumber_them(tmp_path):
    model = save_family(tmp_path, "gemma3_text", num_key_value_heads=1, **WINDOWS)
    ranks = ThreadRanks(tmp_path, 4)
    assert [len(heads.queries) for heads in ranks.blueprint.heads] == [2, 2, 1, 1]
    assert_matches(ranks, model)


def test_each_rank_holds_a_part_of_the_weights_and_the_kv():
    whole, parts = blueprint("mixtral").footprint(0), blueprint("mixtral", 3)
    assert not parts.notes
    assert all(parts.footprint(rank).weights < 0.4 * whole.weights for rank in range(3))
    assert [parts.footprint(rank).per_slot for rank in range(3)] == [whole.per_slot // 3] * 3


@pytest.mark.parametrize(
    ("family", "said"), [("gpt2", "no tensor-parallel plan"), ("olmo2", "heads")]
)
def test_what_does_not_split_is_replicated_and_announced(family, said):
    parts = blueprint(family, 2)
    assert parts.footprint(1).per_slot == blueprint(family).footprint(0).per_slot
    (note,) = parts.notes
    assert said in note
    assert "replicated" in note


def test_layers_are_grouped_by_attention_type():
    assert blueprint("gemma2", **WINDOWS).context.groups == (FULL, Window(9))


def test_the_context_ends_with_the_table_of_positions():
    sizes = {"d_model": 24, "decoder_layers": 1, "vocab_size": 99, "pad_token_id": 0}
    config = AutoConfig.for_model("whisper", is_encoder_decoder=False, **sizes)
    settings = EngineSettings(model="none", dtype="float32", device="cpu")
    assert draw_blueprint(config, settings).context.max_len == config.max_target_positions


def test_bfloat16_stays_close(tmp_path):
    model = save_family(tmp_path, "gemma2", **WINDOWS, initializer_range=0.05)
    sequences = random_tokens([30], 259)
    (actual,) = Driver(ThreadRanks(tmp_path, 2, "bfloat16"), sequences).logits()
    (expected,) = expected_logits(model, sequences)
    assert (actual - expected).std() < 0.03 * expected.std()


def test_a_checkpoint_saved_without_the_base_prefix_loads(tmp_path):
    model = save_family(tmp_path, "gpt2")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {name.removeprefix("transformer."): x.clone() for name, x in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(ThreadRanks(tmp_path), model)


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("mamba", {}, "recurrent"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("bloom", {}, "bypasses"),
        ("bert", {}, "neither causal"),
        ("llama", {"is_causal": False}, "neither causal"),
        ("bart", {"is_causal": False}, "not causal"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention layers"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantized with 'hqq'"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(family, overrides, reason):
    with pytest.raises(SetupError, match=reason):
        blueprint(family, **overrides)


def test_undeclared_state_between_tokens_is_found_without_weights(monkeypatch):
    forward = GPT2MLP.forward
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, x: forward(self, x) + 1e-9 * x.roll(1, 1))
    with pytest.raises(SetupError, match="mixes tokens outside attention"):
        blueprint("gpt2")


def test_a_plan_that_would_cut_through_a_sum_is_not_followed(tmp_path, monkeypatch):
    def forward(self, x):
        x = self.dense_h_to_4h(x)
        return self.dense_4h_to_h(self.act(x - x.mean(-1, keepdim=True)))

    monkeypatch.setattr(modeling_gpt_neox.GPTNeoXMLP, "forward", forward)
    model = save_family(tmp_path, "gpt_neox")
    ranks = ThreadRanks(tmp_path, 2)
    assert [len(heads.kv) for heads in ranks.blueprint.heads] == [3, 3]
    assert_matches(ranks, model)


def test_attention_that_differs_from_ours_is_found_at_load(tmp_path, monkeypatch):
    save_family(tmp_path, "gpt_neox")
    eager = modeling_gpt_neox.eager_attention_forward

    def unusual(module, query, *rest, **options):
        return eager(module, torch.relu(query), *rest, **options)

    monkeypatch.setattr(modeling_gpt_neox, "eager_attention_forward", unusual)
    with pytest.raises(SetupError, match="logits differ"):
        ThreadRanks(tmp_path, 2)
