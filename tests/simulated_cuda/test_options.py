"""Request options, with rank 0 on a GPU where no thread starts and no tensor lands by default."""

import pytest
import torch

from shoal.worker import LLM
from tests.models import save_tiny_model
from tests.simulated_cuda.device.gpu import GPUS
from tests.simulated_cuda.engines import OVERLAPPED, Cost, budget, no_compilation, serve
from tests.worker.llm.oracle import TENSORS, assert_same_distributions, assert_same_output

GPU = 3
PROMPT = [5, 6, 7, 5, 6]
ASSISTED = {
    "assistant_model": "draft",
    "num_assistant_tokens": 3,
    "assistant_confidence_threshold": 0.0,
}

# Each has its options, and the launches, waits and stalls that a step may cost.
SEARCHES = {
    "greedy": ({}, OVERLAPPED),
    "repetition penalty": ({"repetition_penalty": 1.4}, Cost(25, 1, 0)),
    "least length": ({"min_new_tokens": 4}, Cost(20, 1, 0)),
    "suppressed tokens": ({"suppress_tokens": list(range(3, 130))}, Cost(22, 1, 0)),
    "bad words": ({"bad_words_ids": [[9], [6, 7]]}, Cost(33, 1, 0)),
    "no repeated n-grams": ({"no_repeat_ngram_size": 2}, Cost(27, 1, 0)),
    "no copied n-grams": ({"encoder_no_repeat_ngram_size": 1}, Cost(22, 1, 0)),
    "forced end": (
        {"forced_eos_token_id": 9, "exponential_decay_length_penalty": (1, 1.1)},
        Cost(36, 1, 0),
    ),
    "watermark": ({"watermarking_config": {"bias": 4.0}}, Cost(24, 1, 0)),
    "guidance": ({"guidance_scale": 1.7}, Cost(24, 1, 0)),
    "beams": ({"num_beams": 3}, Cost(18, 4, 4)),
    "prompt lookup": ({"prompt_lookup_num_tokens": 2}, Cost(8, 1, 1)),
}
SAMPLERS = {
    "top-k": ({"top_k": 20}, Cost(30, 1, 0)),
    "top-p and min-p": ({"top_k": 0, "top_p": 0.8, "min_p": 0.02}, Cost(21, 1, 0)),
    "entropy": ({"top_k": 0, "top_h": 0.8, "eta_cutoff": 0.01}, Cost(90, 1, 0)),
    "typical": ({"top_k": 0, "typical_p": 0.7}, Cost(43, 1, 0)),
}
# transformers has none of these.
OWN = {
    "log-probabilities": ({"logprobs": 3}, Cost(26, 1, 0)),
    "penalties and bias": ({"frequency_penalty": 1.0, "logit_bias": {9: 2.0}}, Cost(31, 1, 0)),
    "allowed tokens": ({"allowed_token_ids": [9, 40, 41]}, Cost(22, 1, 0)),
    "several samples": ({"temperature": 1.0, "seed": 1, "num_return_sequences": 3}, Cost(18, 1, 0)),
    "structured output": ({"structured_output": {"regex": "[a-c]{9}"}}, Cost(21, 1, 0)),
}


def cases(table):
    return pytest.mark.parametrize(("options", "most"), table.values(), ids=table)


@pytest.fixture(scope="module")
def model(llama):
    return llama[1]


@pytest.fixture(scope="module")
def llm(llama, tmp_path_factory):
    draft = tmp_path_factory.mktemp("draft")
    save_tiny_model(draft, max_position_embeddings=64)  # the same weights, so its drafts are right
    with serve(
        llama[0], [GPU], assistant_models={"draft": str(draft)}, reasoning_format="think"
    ) as llm:
        yield llm


@pytest.fixture(scope="module")
def on_cpu(llama):
    with LLM(llama[0], device="cpu", threads=1, num_blocks=32, reasoning_format="think") as llm:
        yield llm


@pytest.fixture(autouse=True)
def _other_gpus_stay_untouched():
    yield
    assert {gpu.device.index for gpu in GPUS if gpu.has_context or gpu.log} == {GPU}


@cases(SEARCHES)
def test_a_search_gives_transformers_tokens(llm, model, options, most):
    inputs, options = torch.tensor([PROMPT]), options | {"max_new_tokens": 7}
    with budget(most, GPU):
        ours = llm.generate(inputs.to(llm.device), **options)
    assert ours.device == llm.device
    assert ours.tolist() == model.generate(inputs, **options).tolist()


@cases(SAMPLERS)
def test_a_sampler_has_transformers_distribution(llm, model, monkeypatch, options, most):
    options = options | {"temperature": 1.3, "max_new_tokens": 4}
    inputs = {"input_ids": torch.tensor([PROMPT])}
    assert_same_distributions(llm, model, monkeypatch, inputs, **options)
    with budget(most, GPU):
        llm.submit(PROMPT, seed=1, ignore_eos=True, **options).result(120)


@cases(OWN)
def test_an_option_of_our_own_gives_the_cpus_tokens(llm, on_cpu, options, most):
    with budget(most, GPU):
        ours = llm.submit(PROMPT, max_new_tokens=5, **options).result(120)
    theirs = on_cpu.submit(PROMPT, max_new_tokens=5, **options).result(120)
    assert [c.token_ids for c in ours.choices] == [c.token_ids for c in theirs.choices]


@pytest.mark.parametrize(
    "options",
    [
        {"min_new_tokens": 9, "frequency_penalty": 0.1, "logprobs": 2, "guidance_scale": 1.1},
        {"structured_output": {"regex": "[ab]{12}"}, "no_repeat_ngram_size": 6},
        {"temperature": 0.1, "top_h": 0.8, "watermarking_config": {"ngram_len": 2, "keys": [1]}},
    ],
)
def test_a_draft_is_checked_with_one_wait_under_any_options(llm, options):
    options, drafted = options | {"max_new_tokens": 9, "seed": 1}, llm.stats().drafted_tokens
    options["allowed_token_ids"] = prompt = llm.tokenizer(
        "abba", add_special_tokens=False
    ).input_ids
    with budget(Cost(launches=400, waits=1, stalls=1), GPU):
        ours = llm.submit(prompt, prompt_lookup_num_tokens=2, **options).result(120)
    assert llm.stats().drafted_tokens > drafted
    assert ours.token_ids == llm.submit(prompt, **options).result(120).token_ids


def test_a_thinking_budget_gives_the_cpus_tokens(llm, on_cpu):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>"}]
    options = {"continue_final_message": True, "thinking_token_budget": 0, "max_new_tokens": 10}
    with budget(Cost(24, 1, 0), GPU):
        ours = llm.submit(chat, **options).result(120)
    assert llm.tokenizer.decode(ours.token_ids).startswith("</think>")
    assert ours.token_ids == on_cpu.submit(chat, **options).result(120).token_ids


def test_prompt_log_probabilities_are_transformers(llm, model):
    inputs = torch.tensor([PROMPT * 3])
    result = llm.submit(inputs, max_new_tokens=1, prompt_logprobs=2).result(120)
    expected = model(inputs).logits[0, :-1].log_softmax(1).gather(1, inputs[0, 1:, None])
    actual = [entry.logprob for entry in result.prompt_logprobs[1:]]
    assert actual == pytest.approx(expected.flatten().tolist(), abs=2e-3)


def test_returned_tensors_are_transformers(llm, model):
    inputs = llm.tokenizer(["one two", "a"], return_tensors="pt", padding=True, padding_side="left")
    options = TENSORS | {"max_new_tokens": 3}
    assert_same_output(llm.generate(**inputs, **options), model.generate(**inputs, **options))


def test_an_assistant_changes_no_token(llm, model):
    accepted = llm.stats().accepted_tokens
    with budget(Cost(launches=26, waits=4, stalls=4), GPU):  # the assistant's steps count too
        result = llm.submit(PROMPT, max_new_tokens=9, **ASSISTED).result(120)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=9)[0, len(PROMPT) :]
    assert result.token_ids == expected.tolist()
    assert llm.stats().accepted_tokens > accepted
    assert not llm.stats().failed_drafts


def test_sampling_from_a_later_row_of_the_logits_compiles_nothing(llm):
    """With an odd vocabulary such a row is not aligned, and Triton compiles for each alignment."""
    options = {"max_new_tokens": 6, "temperature": 1.0, "top_p": 0.9, "seed": 1}
    with no_compilation():
        assisted = llm.submit(PROMPT, **options, **ASSISTED).result(120)
    assert assisted.token_ids == llm.submit(PROMPT, **options).result(120).token_ids
