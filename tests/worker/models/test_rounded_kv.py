"""`kv_cache_dtype` holds more tokens, costs little, and keeps the same bits on any layout."""

import pytest
import torch
from transformers import AutoConfig, DynamicCache

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.forecast import forecast
from shoal.worker.models import decide, draw_blueprint
from tests.worker.driver import Driver, expected_logits, random_tokens
from tests.worker.families import save_case, save_family
from tests.worker.formats.writers import quantize
from tests.worker.heads import always_drafting, save_with_last_layer_as_head
from tests.worker.loading.edits import edit_weights
from tests.worker.threads import ThreadRanks

SEQUENCES = random_tokens([30, 7], 259)
ATTENTION = "model.layers.0.self_attn"
ONE_LAYER = {"num_hidden_layers": 1}


def logits(folder, ranks=1, chunk=13, sources=None, **settings):
    runner = ThreadRanks(folder, ranks, **settings)
    return torch.cat(Driver(runner, SEQUENCES, sources).logits(chunk))


def assert_rounded_a_little(actual, exact, kv):
    """Not the worst row: rounding may send a token to another expert."""
    error = ((actual - exact).std(1) / exact.std(1)).median()
    assert 1e-4 < error < {"int8": 0.05, "fp8": 0.2}[kv]


@pytest.mark.parametrize(
    ("case", "kv"),
    [("gpt_oss", "fp8"), ("gemma4", "int8"), ("qwen3_5_text", "int8"), ("deepseek_v3", "fp8")],
    ids=["windows", "shared KV", "a hybrid", "latents"],
)
def test_chunks_blocks_and_ranks_change_no_bit(tmp_path, case, kv):
    model, actual = save_case(tmp_path, case), logits(tmp_path, kv_cache_dtype=kv)
    assert_rounded_a_little(actual, torch.cat(expected_logits(model, SEQUENCES)), kv)
    assert torch.equal(logits(tmp_path, 3, chunk=4, block_size=16, kv_cache_dtype=kv), actual)


@pytest.mark.parametrize(("family", "kv"), [("gpt_neox", "fp8"), ("bart", "int8")])
def test_stock_modules_and_encoder_decoders(tmp_path, family, kv):
    model = save_family(tmp_path, family)
    sources = random_tokens([5, 20], 259) if family == "bart" else None
    exact = torch.cat(expected_logits(model, SEQUENCES, sources))
    assert_rounded_a_little(logits(tmp_path, 2, sources=sources, kv_cache_dtype=kv), exact, kv)


class RoundingCache(DynamicCache):
    """Rounds to e4m3 by a scale for keys and one for values."""

    scales = (0.3, 0.07)

    def update(self, keys, values, *arguments, **options):
        pairs = zip((keys, values), self.scales, strict=True)
        rounded = [(x / scale).to(torch.float8_e4m3fn).float() * scale for x, scale in pairs]
        return super().update(*rounded, *arguments, **options)


def add_scales(folder, spelling, scales=RoundingCache.scales):
    names = [spelling.format(part) for part in "kv"]
    added = dict(zip(names, map(torch.tensor, scales), strict=True))
    edit_weights(folder, lambda tensors: tensors.update(added))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:`past_key_values`")  # older versions have no other name
@pytest.mark.parametrize(
    ("family", "spelling"),
    [
        ("llama", f"{ATTENTION}.{{0}}_scale"),
        ("llama", f"{ATTENTION}.{{0}}_proj.{{0}}_scale"),
        ("stablelm", f"{ATTENTION}.{{0}}_proj.output_scale"),
    ],
)
def test_a_checkpoints_scales_are_used(tmp_path, family, spelling):
    model = save_family(tmp_path, family, **ONE_LAYER)
    add_scales(tmp_path, spelling)
    expected = [model(torch.tensor([ids]), past_key_values=RoundingCache()) for ids in SEQUENCES]
    errors = logits(tmp_path, kv_cache_dtype="fp8") - torch.cat([x.logits[0] for x in expected])
    assert errors.abs().median() < 1e-4


def test_scales_beside_quantized_weights_are_found_and_checked(tmp_path):
    save_family(tmp_path, "llama", **ONE_LAYER)
    quantize(tmp_path, "fp8 by tensor")
    add_scales(tmp_path, f"{ATTENTION}.{{0}}_proj.{{0}}_scale", (1.0, -1.0))
    assert logits(tmp_path).isfinite().all()
    with pytest.raises(SetupError, match=r"v_proj\.v_scale' is not a positive"):
        logits(tmp_path, kv_cache_dtype="fp8")


def test_a_scale_that_is_too_small_clips_nothing(tmp_path):
    save_family(tmp_path, "llama", **ONE_LAYER)
    without = logits(tmp_path, kv_cache_dtype="fp8")
    add_scales(tmp_path, f"{ATTENTION}.{{0}}_scale", (1e-6, 1e-6))
    assert torch.equal(logits(tmp_path, kv_cache_dtype="fp8"), without)


def test_the_plan_holds_nearly_twice_the_tokens(tmp_path):
    AutoConfig.for_model("llama", dtype="bfloat16").save_pretrained(tmp_path)
    blocks = {}
    for kv in "auto", "fp8", "int8":
        settings = EngineSettings(model=str(tmp_path), kv_memory="8GiB", kv_cache_dtype=kv)
        blocks[kv] = forecast(settings, 80 << 30).memory_plan.capacity.num_blocks
    assert blocks["fp8"] == blocks["int8"] == blocks["auto"] * 256 // 132


def test_int8_latents_are_refused():
    config, settings = AutoConfig.for_model("deepseek_v3"), {"kv_cache_dtype": "int8"}
    with pytest.raises(SetupError, match="int8 does not suit latent attention"):
        draw_blueprint(config, decide(EngineSettings(model="x", **settings), config))


def test_a_heads_drafts_change_no_answer(tmp_path):
    save_with_last_layer_as_head(tmp_path, "glm4_moe")
    options, answers = {"max_new_tokens": 9, "ignore_eos": True, "logprobs": 1}, []
    with LLM(tmp_path, draft_head="mtp", kv_cache_dtype="int8", threads=1, num_blocks=64) as llm:
        with always_drafting():
            answers.append(llm.submit(SEQUENCES[1], **options).result().logprobs)
        assert llm.stats().drafted_tokens
        with always_drafting(depth=0):
            answers.append(llm.submit(SEQUENCES[1], **options).result().logprobs)
    assert answers[0] == answers[1]
