"""`LLM.generate` on tiny random T5 and BART models, against transformers."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shoal.worker import LLM
from tests.worker.families import save_family
from tests.worker.llm.oracle import TENSORS, assert_same_output
from tests.worker.llm.test_generate import MANY_EOS, random_options
from tests.worker.steps import StepWatcher


@pytest.fixture(scope="module", params=["t5", "bart"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_family(folder, request.param)


@pytest.fixture(scope="module")
def model(saved):
    return saved[1]


@pytest.fixture(scope="module")
def llm(saved):
    with LLM(saved[0], block_size=4, num_blocks=64, max_batch_tokens=32, threads=1) as llm:
        yield llm


@pytest.fixture
def padded(llm):
    prompts = ["one two one two one", "three", "a b a b a"]
    return dict(llm.tokenizer(prompts, return_tensors="pt", padding=True))


def test_random_combinations_run_concurrently(llm, model, single, padded, monkeypatch):
    steps = StepWatcher(llm._engine.running.ranks, monkeypatch)
    rng = random.Random(0)
    calls = [rng.choice([single, padded]) | random_options(rng) for _ in range(24)]
    calls = [call for call in calls if "guidance_scale" not in call]
    with ThreadPoolExecutor(12) as threads:
        outputs = list(threads.map(lambda call: llm.generate(**call), calls))
    most_in_a_call = max(len(call["input_ids"]) * call.get("num_beams", 1) for call in calls)
    assert steps.most_sequences > most_in_a_call
    for call, ours in zip(calls, outputs, strict=True):
        print(call)
        assert_same_output(ours, model.generate(**call))


@pytest.mark.parametrize(
    "options",
    [
        {"attention_mask": None},
        {"max_new_tokens": None, "max_length": 7, "min_length": 5, "eos_token_id": MANY_EOS},
        {"forced_bos_token_id": 9, "begin_suppress_tokens": list(range(10, 200)), "num_beams": 2},
        {"decoder_input_ids": torch.tensor([[7, 8], [9, 10], [11, 12]]), "repetition_penalty": 2.0},
        {"decoder_start_token_id": [5, 6, 7]},
        {"labels": torch.ones(3, 4, dtype=torch.long)},
        {"output_attentions": True, "output_hidden_states": True},
        {"output_attentions": True, "output_hidden_states": True, "num_beams": 3},
    ],
)
def test_decoder_prompts_and_output_classes(llm, model, padded, options):
    call = padded | TENSORS | {"max_new_tokens": 5} | options
    call = {name: value for name, value in call.items() if value is not None}
    assert_same_output(llm.generate(**call), model.generate(**call))


def test_speculation_and_submit_give_the_same_tokens(llm, model, single):
    call = single | {"max_new_tokens": 10}
    expected = model.generate(**call)
    for speculation in ({"assistant_model": model}, {"prompt_lookup_num_tokens": 3}):
        drafted = llm.stats().drafted_tokens
        assert_same_output(llm.generate(**call, **speculation), expected)
        assert llm.stats().drafted_tokens > drafted, list(speculation)
    result = llm.submit(single["input_ids"], max_new_tokens=10).result()
    assert result.token_ids == expected[0, 1:].tolist()
