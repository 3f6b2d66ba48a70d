"""Whole engines on real GPUs, with real graphs, and with NCCL where there are two."""

import gc
import os
import signal
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from shoal.engine.errors import Unavailable
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.devices.buckets import Buckets
from shoal.worker.devices.cuda import DRIVER_BYTES, LAUNCH_BYTES, OWN_LAUNCHES
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks.group import RankGroup
from tests.models import save_tiny_model
from tests.worker.driver import Driver, expected_logits, random_tokens
from tests.worker.families import save_case, save_family

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU; see make test-gpu"),
]
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
RANKS = [1, pytest.param(2, marks=TWO_GPUS)]
# Real head and group sizes, and widths at which cuBLAS changes its algorithm with the batch.
WIDE = {
    "vocab_size": 4099,
    "hidden_size": 1536,
    "intermediate_size": 2816,
    "num_attention_heads": 12,
    "num_key_value_heads": 3,
    "head_dim": 128,
    "initializer_range": 0.03,
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny_model(folder)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return folder, save_tiny_model(folder, **WIDE)


def load(checkpoint, **settings):
    return LLM(
        checkpoint[0], **{"device": "cuda", "dtype": "float32", "num_blocks": 1024} | settings
    )


def open_ranks(checkpoint, **settings):
    settings = EngineSettings(model=str(checkpoint[0]), device="cuda", **settings)
    return closing(RankGroup(settings, Checkpoint.open(settings)))


@pytest.mark.parametrize("ranks", RANKS)
def test_float32_tokens_equal_transformers(tiny, ranks):
    model, prompts = tiny[1], random_tokens([300, 1, 40, 17, 90], 259)
    with load(tiny, tensor_parallel=ranks, num_blocks=24, max_batch_tokens=64) as llm:
        results = llm.generate_batch(prompts, max_new_tokens=40, progress_bar=False)
        for prompt, result in zip(prompts, results, strict=True):
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=40)
            assert result.token_ids == expected[0, len(prompt) :].tolist()
        inputs = torch.tensor([prompts[3] * 2])
        for options in (
            {"num_beams": 3},
            {"prompt_lookup_num_tokens": 4},
            {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 5},
        ):
            actual = llm.generate(inputs.to(llm.device), max_new_tokens=12, **options)
            assert actual.tolist() == model.generate(inputs, max_new_tokens=12, **options).tolist()


@pytest.mark.parametrize("deterministic", [False, True])
def test_bfloat16_is_as_close_to_float32_as_transformers_is(wide, deterministic):
    folder, model = wide
    sequences = random_tokens([700, 30, 300], WIDE["vocab_size"])
    exact = torch.cat(expected_logits(model, sequences))
    rounded = type(model).from_pretrained(folder, dtype=torch.bfloat16)
    theirs = torch.cat(expected_logits(rounded, sequences))
    with open_ranks(wide, dtype="bfloat16", num_blocks=256, deterministic=deterministic) as ranks:
        ours = torch.cat(Driver(ranks, sequences).logits(chunk=200, tail=20)).cpu()
    assert (ours - exact).std() < 1.2 * (theirs - exact).std()


@pytest.mark.parametrize(("quantization", "kv"), [("int4", "int8"), ("fp8", "fp8")])
def test_rounded_weights_and_kv_are_near_the_reference(wide, quantization, kv, monkeypatch):
    """Where the chip has FP8 products, activations are rounded too, and the reference's are not."""
    settings = {"dtype": "bfloat16", "quantization": quantization, "kv_cache_dtype": kv}
    sequences, results = random_tokens([700, 30, 300], WIDE["vocab_size"]), []
    for kernels in "triton", "reference":
        monkeypatch.setenv("SHOAL_KERNELS", kernels)
        with open_ranks(wide, num_blocks=256, **settings) as ranks:
            results.append(torch.cat(Driver(ranks, sequences).logits(chunk=200, tail=20)).cpu())
    assert (results[0] - results[1]).std() < 0.2 * results[1].std()


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize(
    ("quantization", "kv"), [(None, "auto"), ("int8", "auto"), ("int4", "int8"), ("fp8", "fp8")]
)
def test_a_deterministic_answer_repeats_bit_for_bit(wide, ranks, quantization, kv, monkeypatch):
    options = {"max_new_tokens": 48, "temperature": 1.0, "top_p": 0.95, "seed": 7, "logprobs": 3}
    settings = {"dtype": "bfloat16", "deterministic": True, "quantization": quantization}
    settings |= {"tensor_parallel": ranks, "kv_cache_dtype": kv}
    prompt, *others = random_tokens([750, *range(5, 315, 10)], WIDE["vocab_size"])

    def answer(llm, crowd=()):
        prompts = [*crowd[:20], prompt, *crowd[20:]]
        results = llm.generate_batch(prompts, ignore_eos=True, progress_bar=False, **options)
        return results[prompts.index(prompt)].logprobs

    with load(wide, **settings) as llm:
        alone = answer(llm)
        assert answer(llm) == alone, "from the prefix cache"
        assert answer(llm, others) == alone, "in a crowd"
    with load(wide, **settings, max_batch_tokens=37, num_blocks=64) as llm:
        assert answer(llm, others) == alone, "in small chunks and a small pool"
        assert llm.stats().preemptions > 0
    monkeypatch.setenv("SHOAL_CUDA_GRAPHS", "0")
    with load(wide, **settings) as llm:
        assert answer(llm) == alone, "without graphs"


def graph_checks(rank):
    return [check.fault for check in rank.checks.made if check.name == "CUDA graphs"]


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("family", ["gpt2", "cohere", "olmoe", "phimoe", "t5", "bart"])
def test_stock_models_and_encoder_decoders_run_on_graphs(tmp_path, family, ranks):
    experts = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    model = save_family(tmp_path, family, **experts if "moe" in family else {})
    prompts = random_tokens([70, 1, 17], 259)
    with load([tmp_path], tensor_parallel=ranks, dtype="float32", max_batch_tokens=128) as llm:
        assert graph_checks(llm._engine.running.ranks.leader) == [None]
        results = llm.generate_batch(prompts, max_new_tokens=12, progress_bar=False)
    for prompt, result in zip(prompts, results, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=12)[0].tolist()
        assert result.token_ids == expected[1 if model.config.is_encoder_decoder else len(prompt) :]


@pytest.mark.parametrize("case", ["qwen3", "qwen3_next", "deepseek_v3", "nemotron_h", "gemma4"])
def test_a_large_mixed_step_replays(tmp_path, case):
    """Its padding tokens belong to no sequence, and its padding sequences have no tokens."""
    model = save_case(tmp_path, case)
    sequences = random_tokens([450] * 4 + [1] * 40, 259)
    with open_ranks([tmp_path], dtype="float32", num_blocks=8192, max_model_len=512) as ranks:
        plan = Driver(ranks, sequences).plan({i: range(len(s)) for i, s in enumerate(sequences)})
        plan = replace(plan, scored_rows=plan.query_starts[1:] - 1)
        assert graph_checks(ranks.leader) == [None]
        assert Buckets(ranks.capacity, mixed=True).holding(1840, 44, mixed=True).tokens == 1920
        actual = ranks.run(plan).cpu()
    expected = torch.stack([logits[-1] for logits in expected_logits(model, sequences)])
    assert (actual - expected).std() < 1e-2 * expected.std()


@pytest.mark.parametrize(
    ("extra", "said"),
    [
        (lambda x: x.sum().item(), "waits for the GPU"),
        (lambda x: torch.tensor([1.0], device=x.device), "copies between"),
        (lambda x: torch.cuda.current_stream().synchronize(), "captur"),  # only CUDA finds it
    ],
)
def test_a_model_that_cannot_be_captured_leaves_the_gpu_usable(tmp_path, monkeypatch, extra, said):
    model, forward = save_family(tmp_path, "gpt2"), GPT2MLP.forward
    monkeypatch.setattr(
        GPT2MLP, "forward", lambda mlp, x: (x.is_cuda and extra(x), forward(mlp, x))[1]
    )
    prompt = torch.tensor(random_tokens([9], 259))
    with load([tmp_path], dtype="float32", max_batch_tokens=16) as llm:
        assert said in llm._engine.running.ranks.leader.blueprint.notes[-1]
        actual = llm.generate(prompt.to(llm.device), max_new_tokens=8)
    assert actual.tolist() == model.generate(prompt, max_new_tokens=8).tolist()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.empty_cache()
    assert torch.rand(4, device="cuda").max().item() < 1


def test_graphs_take_no_more_of_the_driver_s_memory_than_is_allowed_for(wide):
    def outside_torch():
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    before = outside_torch()
    with open_ranks(wide, dtype="bfloat16", num_blocks=256) as ranks:
        count = len(list(Buckets(ranks.capacity, mixed=True)))
        assert graph_checks(ranks.leader) == [None]
        assert outside_torch() - before < DRIVER_BYTES + count * OWN_LAUNCHES * LAUNCH_BYTES


def test_a_step_waits_for_nothing_but_its_tokens(wide):
    """torch raises at any wait for a whole stream. The engine waits on an event."""
    prompts = random_tokens([600, 3, 40], WIDE["vocab_size"])
    sampled = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1}
    with load(wide, dtype="bfloat16") as llm:
        torch.cuda.set_sync_debug_mode("error")
        try:
            handles = [
                llm.submit(prompt, max_new_tokens=16, ignore_eos=True, **options)
                for prompt, options in zip(prompts, [{}, sampled, {"logprobs": 2}], strict=True)
            ]
            assert [len(handle.result(120).token_ids) for handle in handles] == [16] * 3
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_the_largest_step_stays_within_the_budget(wide):
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    settings = {"memory_fraction": 0.1, "max_batch_tokens": 256, "max_running": 10**5}
    with open_ranks(wide, dtype="bfloat16", **settings) as ranks:
        sequences = random_tokens([ranks.capacity.max_model_len] * 4, WIDE["vocab_size"])
        driver = Driver(ranks, sequences)
        torch.cuda.reset_peak_memory_stats()
        for start in range(0, len(sequences[0]), 64):
            ranks.run(driver.plan(dict.fromkeys(range(4), range(start, start + 64))))
        budget = ranks.memory_plan.budgets[0]
        assert budget - (1 << 30) < torch.cuda.max_memory_reserved() - before <= budget


def test_running_out_of_memory_makes_the_engine_unavailable(tiny):
    def hog(input_ids, scores):
        return scores.new_empty(1 << 40)

    with load(tiny) as llm, pytest.raises(Unavailable, match="out of memory"):
        llm.generate(torch.tensor([[5, 6]]), max_new_tokens=4, logits_processor=[hog])


@TWO_GPUS
def test_a_dead_rank_ends_the_step_and_no_wrong_token_is_sent(tiny):
    options = {"max_new_tokens": 2000, "ignore_eos": True}
    with load(tiny, tensor_parallel=2, prefix_caching=False) as llm:
        expected, seen = llm.submit([5, 6], **options).result(120).token_ids, []
        follower = llm._engine.running.ranks.ranks[1]
        assert follower.device == "cuda:1"

        def read_and_kill():
            for delta in llm.submit([5, 6], **options):
                seen.extend(delta.token_ids)
                if len(seen) == 10:
                    os.kill(follower.pid, signal.SIGKILL)

        with pytest.raises(Unavailable):
            read_and_kill()
        assert seen == expected[: len(seen)]
