"""Tiny models through the Triton kernels, against transformers."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.devices.graphs import GraphExecutor
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks.group import RankGroup
from tests.models import save_tiny_model
from tests.vision_models import chat_of, picture, save_vision_model
from tests.worker.driver import assert_matches, random_tokens
from tests.worker.families import save_case

WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "qwen3": WINDOWED,  # fused, with norms on each head
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "olmo2": {},  # a norm across heads
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},  # sinks
    "mixtral": {
        "num_local_experts": 2,
        "num_hidden_layers": 1,
        "hidden_act": "relu",
    },  # stock modules
}


@pytest.fixture
def settings(device, monkeypatch):
    monkeypatch.setenv("SHOAL_KERNELS", "triton")
    sizes = {"block_size": 4, "num_blocks": 256, "max_batch_tokens": 64, "max_model_len": 128}
    return {"device": device.type, "dtype": "float32", "threads": 1, **sizes}


def check_logits(folder, model, settings, **lengths):
    settings = EngineSettings(model=str(folder), **settings)
    with closing(RankGroup(settings, Checkpoint.open(settings))) as ranks:
        assert ranks.kernels_name == "triton"
        rank = ranks.leader
        if not ranks.asynchronous and rank.model.capturable:  # so that the kernels see padding
            rank.execute = GraphExecutor(rank, lambda work: work)
        on_host = SimpleNamespace(
            capacity=ranks.capacity,
            vocab_size=ranks.vocab_size,
            run=lambda plan: ranks.run(plan).cpu(),
        )
        assert_matches(on_host, model, **lengths)


def test_greedy_tokens_equal_transformers(tmp_path, settings):
    model, prompts = save_tiny_model(tmp_path), random_tokens([9, 3], 259)
    with LLM(tmp_path, **settings) as llm:
        results = llm.generate_batch(prompts, max_new_tokens=6, progress_bar=False)
    for prompt, result in zip(prompts, results, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=6)
        assert result.token_ids == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_decoders_give_transformers_logits(tmp_path, settings, family):
    model = save_tiny_model(tmp_path, family, **FAMILIES[family])
    model.set_attn_implementation("eager")  # the others drop the soft cap
    check_logits(tmp_path, model, settings, lengths=(11, 2, 3))


@pytest.mark.parametrize("case", ["deepseek_v3", "gemma4"])
def test_latent_and_shared_caches_give_transformers_logits(tmp_path, settings, case):
    """DeepSeek's layer is a dense one, and Gemma's last reads the KV of its first."""
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 3}
    layers = {"num_hidden_layers": 1}
    if case == "gemma4":
        layers = {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "num_key_value_heads": 1}
        layers["layer_types"] = 2 * ["full_attention"]
    check_logits(tmp_path, save_case(tmp_path, case, **sizes, **layers), settings, lengths=(6, 2))


@pytest.mark.parametrize("case", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_hybrids_give_transformers_logits(tmp_path, settings, case):
    check_logits(tmp_path, save_case(tmp_path, case), settings, lengths=(5, 2))


def test_an_encoder_decoder_gives_transformers_logits(tmp_path, settings):
    sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("t5", num_layers=1, decoder_start_token_id=0, **sizes)
    model = AutoModelForSeq2SeqLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    check_logits(tmp_path, model, settings, lengths=(6, 2), source_lengths=(9, 1))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_deterministic_answer_repeats_bit_for_bit(tmp_path, settings, quantization):
    """Alone in one chunk, and then in a crowd, in small chunks, partly from the prefix cache."""
    save_tiny_model(tmp_path, num_hidden_layers=1)
    settings |= {"dtype": "float16", "deterministic": True, "quantization": quantization}
    options = {"max_new_tokens": 3, "temperature": 1.0, "seed": 7, "logprobs": 2}
    prompt, other = random_tokens([14, 3], 259)
    with LLM(tmp_path, **settings) as llm:
        alone = llm.submit(prompt, **options).result()
    with LLM(tmp_path, **settings | {"max_batch_tokens": 5}) as llm:
        llm.submit(prompt[:5], max_new_tokens=1).result()
        _, crowded = llm.generate_batch([other, prompt], progress_bar=False, **options)
    assert crowded.cached_tokens == 4
    assert (crowded.token_ids, crowded.logprobs) == (alone.token_ids, alone.logprobs)


def test_an_image_s_rotation_and_deeper_features(tmp_path, settings):
    oracle = save_vision_model(tmp_path, "qwen3_vl")
    inputs = oracle.inputs(chat_of(picture(0, 24, 16)))
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    with LLM(tmp_path, **settings) as llm:
        ours = llm.generate(**inputs, **options).logits
    expected = oracle.model.generate(**inputs, **options).logits
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=0)
