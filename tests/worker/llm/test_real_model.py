"""Each option on a real model, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, WatermarkingConfig

from shoal.worker import LLM
from tests.hub_models import GPT2
from tests.worker.llm.oracle import TENSORS, assert_same_distributions, assert_same_output

PROMPT = "one, two, three, one, two,"
TWO, COMMA, ONE = 734, 11, 530  # the model goes on with " two, two"


@pytest.fixture(scope="module")
def llm():
    with LLM(GPT2, dtype="float32", num_blocks=64) as llm:
        yield llm


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def inputs(llm):
    return dict(llm.tokenizer(PROMPT, return_tensors="pt"))


@pytest.fixture(scope="module")
def plain(llm, inputs):
    return llm.generate(**inputs, **TENSORS, max_new_tokens=3)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"encoder_repetition_penalty": 0.5},
        {"no_repeat_ngram_size": 2},
        {"encoder_no_repeat_ngram_size": 2},
        {"bad_words_ids": [[TWO, COMMA]]},
        {"sequence_bias": [[[TWO, ONE], 20.0]]},
        {"suppress_tokens": [COMMA]},
        {"begin_suppress_tokens": [TWO]},
        {"forced_eos_token_id": 2},
        {"eos_token_id": [TWO, COMMA], "min_new_tokens": 2},
        {"eos_token_id": TWO, "min_length": 12},
        {"exponential_decay_length_penalty": (0, 3.0)},
        {"remove_invalid_values": True, "bad_words_ids": [[TWO]]},
        {"renormalize_logits": True},
        {"watermarking_config": WatermarkingConfig(bias=8.0)},
        {"guidance_scale": 2.0},
        {"guidance_scale": 2.0, "negative_prompt_ids": torch.tensor([[ONE, COMMA]])},
        {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5},
        {"stop_strings": ["wo,"]},
    ],
    ids="+".join,
)
def test_search_options(llm, model, inputs, plain, options):
    options = options | TENSORS | {"max_new_tokens": 3, "tokenizer": llm.tokenizer}
    ours = llm.generate(**inputs, **options)
    assert_same_output(ours, model.generate(**inputs, **options))
    unchanged = len(ours.scores) == 3 and all(map(torch.equal, ours.scores, plain.scores))
    assert not unchanged, "the case does not exercise its option"


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.7},
        {"top_k": 5},
        {"top_k": 0, "top_p": 0.9},
        {"min_p": 0.02},
        {"top_h": 0.5, "temperature": 2.0},
        {"typical_p": 0.8},
        {"epsilon_cutoff": 0.003},
        {"eta_cutoff": 0.003},
    ],
    ids="+".join,
)
def test_sampling_options(llm, model, inputs, monkeypatch, options):
    assert_same_distributions(llm, model, monkeypatch, inputs, max_new_tokens=2, **options)


def test_a_forced_first_token(llm, model):
    options = {"forced_bos_token_id": ONE, "max_new_tokens": 2}
    assert_same_output(llm.generate(**options), model.generate(**options))


def test_prompt_lookup_copies_in_few_steps(llm, inputs):
    expected, before = llm.generate(**inputs, max_new_tokens=6), llm.stats()
    assert_same_output(
        llm.generate(**inputs, max_new_tokens=6, prompt_lookup_num_tokens=5), expected
    )
    assert llm.stats().accepted_tokens > before.accepted_tokens


def test_token_healing(llm, model):
    padding = AutoTokenizer.from_pretrained(GPT2, pad_token=llm.tokenizer.eos_token)  # theirs pads
    inputs = llm.tokenizer("The link is http:", return_tensors="pt")
    options = {"token_healing": True, "max_new_tokens": 2}
    healed = llm.generate(**inputs, **options)
    assert llm.tokenizer.decode(healed[0]).startswith("The link is http://")
    assert_same_output(healed, model.generate(**inputs, **options, tokenizer=padding))
    assert llm.submit("The link is http:", **options).result().text.startswith("//")
