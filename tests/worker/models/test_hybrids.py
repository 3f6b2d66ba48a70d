"""Models with recurrent state keep every promise: nothing that the engine does changes a bit."""

import queue
from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file

from shoal.cluster.routing.autoscaling import Demand
from shoal.engine.errors import SetupError
from shoal.engine.messages import ChoiceProgress, Request
from shoal.engine.options.model import Options
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.models.interface import Blueprint
from shoal.worker.models.sharding import Division
from shoal.worker.startup import start_engine
from tests.worker.driver import assert_matches, random_tokens
from tests.worker.families import save_case
from tests.worker.gate import Gate
from tests.worker.threads import ThreadRanks

SEEDED = {"temperature": 0.8, "seed": 3, "logprobs": 2, "ignore_eos": True, "max_new_tokens": 40}
SYSTEM, FIRST, SECOND, THIRD = random_tokens([600, 45, 30, 20], 259)


@pytest.fixture(scope="module", params=["qwen3_5_moe_text", "granitemoehybrid", "lfm2"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, save_case(folder, request.param)


@pytest.fixture(scope="module")
def llm(saved):
    with LLM(saved[0], threads=1, num_blocks=2000, max_batch_tokens=100) as llm:
        yield llm


@pytest.fixture(scope="module")
def plain(saved):
    """It caches and drafts nothing, and reads a prompt in one step."""
    settings = {"prefix_caching": False, "speculation": "off", "max_batch_tokens": 1024}
    with LLM(saved[0], threads=1, num_blocks=200, **settings) as llm:
        yield lambda prompt, **options: bits(llm.submit(prompt, **SEEDED | options).result())


def bits(result):
    return result.token_ids, result.logprobs


def test_a_system_prompt_and_a_next_turn_come_from_the_cache(llm, plain):
    def cached(prompt):
        result = llm.submit(prompt, **SEEDED).result()
        assert bits(result) == plain(prompt)
        return result.cached_tokens, result.token_ids

    _, reply = cached(SYSTEM + FIRST)
    assert cached(SYSTEM + SECOND)[0] == 512, "an interval"
    assert cached(SYSTEM + THIRD)[0] == 592, "where the first two parted"
    assert cached(SYSTEM + FIRST + reply + THIRD)[0] == 672, "the end of the reply"
    assert cached(SYSTEM + FIRST + THIRD)[0] == 640, "the end of the prompt"
    assert cached(SYSTEM + FIRST[:-7] + THIRD)[0] == 624, "before the reply's opening"


def test_another_replica_resumes_a_reply_with_the_same_bits(saved, plain):
    """It is sent only the tokens, so it computes the state again, or finds one that it saved."""
    tokens, logprobs = plain(FIRST)
    settings = EngineSettings(model=str(saved[0]), threads=1, num_blocks=2000, max_batch_tokens=19)
    events = queue.SimpleQueue()
    with closing(start_engine(settings, lambda step: [*map(events.put, step)])) as heir:
        for sent in 11, 30:
            options, progress = (
                Options.parse(SEEDED | {"do_sample": True}),
                ChoiceProgress(tokens[:sent]),
            )
            heir.loop.submit(
                heir.loop.factory.prepare(Request(str(sent), FIRST, options, [progress]))
            )
            deltas = [events.get(timeout=60)]
            while not deltas[-1].finish_reason:
                deltas.append(events.get(timeout=60))
            assert [each for delta in deltas for each in delta.logprobs] == logprobs[sent:]
        assert heir.loop.stats().cached_tokens


def test_autoscaling_counts_a_running_requests_state(llm):
    gate = Gate()
    handle = llm.submit(
        [5],
        max_new_tokens=3,
        logits_processor=[lambda ids, scores: gate(ids, scores) if ids.shape[1] > 1 else scores],
    )
    assert gate.reached.wait(60)
    stats = llm.stats()
    gate.opened.set()
    handle.result()
    assert stats.state_blocks
    assert Demand.of(stats).utilization * stats.total_blocks == pytest.approx(
        stats.state_blocks + 1
    )


def test_drafts_are_rolled_back(llm, plain):
    before = llm.stats()
    always_right = {"assistant_model": llm, "assistant_confidence_threshold": 0}
    for drafter in always_right, {"prompt_lookup_num_tokens": 20}:
        result = llm.submit(FIRST * 4, top_k=2, **SEEDED, **drafter).result()
        assert bits(result) == plain(FIRST * 4, top_k=2)
    after = llm.stats()
    accepted = after.accepted_tokens - before.accepted_tokens
    assert 0 < accepted < after.drafted_tokens - before.drafted_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"guidance_scale": 2.0},
        {"repetition_penalty": 2.0},
    ],
    ids=str,
)
def test_generate_gives_transformers_tokens(saved, llm, options):
    inputs, options = torch.tensor([SECOND]), options | {"max_new_tokens": 20}
    assert llm.generate(inputs, **options).tolist() == saved[1].generate(inputs, **options).tolist()


def test_choices_fork_and_are_preempted_in_a_small_pool(saved, llm):
    def answers(llm):
        handles = [
            llm.submit(prompt, num_return_sequences=2, **SEEDED)
            for prompt in (FIRST, SECOND, THIRD)
        ]
        return [bits(choice) for handle in handles for choice in handle.result().choices]

    state = llm._engine.running.ranks.capacity.state_blocks
    with LLM(saved[0], threads=1, num_blocks=3 * state + 8, max_batch_tokens=19) as small:
        assert answers(small) == answers(llm)
        assert small.stats().preemptions > 0


def test_ranks_in_processes_each_hold_a_part_of_the_state(saved, plain):
    with LLM(saved[0], tensor_parallel=2, threads=1, num_blocks=200) as divided:
        assert bits(divided.submit(FIRST, **SEEDED).result()) == plain(FIRST)
    whole, half = (ThreadRanks(saved[0], ranks).blueprint for ranks in (1, 2))
    assert half.state_bytes(0) < 0.7 * whole.state_bytes(0)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("case", ["qwen3_next", "nemotron_h"])
def test_the_sums_over_ranks_that_gpus_use(tmp_path, monkeypatch, case, ranks):
    """Two ranks have a whole key head or group each, and four share them."""
    monkeypatch.setattr(Blueprint, "division", lambda self, rank: Division(rank, self.size, False))
    model = save_case(tmp_path, case)
    assert_matches(ThreadRanks(tmp_path, ranks), model, lengths=[20])


@pytest.mark.parametrize("case", ["qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2_moe"])
def test_the_names_that_a_model_has_in_memory_load_too(tmp_path, case):
    model = save_case(tmp_path, case)
    save_file({k: v.clone() for k, v in model.state_dict().items()}, tmp_path / "model.safetensors")
    assert_matches(ThreadRanks(tmp_path), model, lengths=[9])


def test_limits_on_mambas_step_apply_to_every_token(tmp_path):
    """transformers applies them to prompts only, so its answers depend on where those end."""
    model = save_case(tmp_path, "nemotron_h", time_step_limit=[0.02, 0.1])
    assert_matches(ThreadRanks(tmp_path), model, lengths=[20])


def test_a_model_without_attention_is_refused(tmp_path):
    save_case(tmp_path, "lfm2", layer_types=["conv"] * 3)
    with pytest.raises(SetupError, match=r"conv layers .* beside attention"):
        ThreadRanks(tmp_path)
