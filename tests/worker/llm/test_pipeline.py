"""transformers' `pipeline()` over an `LLM`, against the same over transformers' own model."""

import copy
import logging
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig, pipeline

CHAT = [{"role": "user", "content": "Hi"}]
BEGUN = [*CHAT, {"role": "assistant", "content": "Well,"}]
TEXTS = ["one two one", "three", "a b a b a"]
GREEDY = {"do_sample": False, "max_new_tokens": 6}


@pytest.fixture
def pipes(llm, model, tiny_llama):
    def build(**options):
        tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
        theirs = pipeline("text-generation", model, tokenizer=tokenizer, **copy.deepcopy(options))
        return pipeline("text-generation", model=llm, **options), theirs

    return build


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("one", {}),
        ("", {}),
        (TEXTS, {"return_full_text": False}),
        (TEXTS, {"batch_size": 2}),
        (TEXTS, {"batch_size": 2, "num_beams": 2, "num_return_sequences": 2}),
        (CHAT, {}),
        ([CHAT, BEGUN], {"batch_size": 2}),
        ("one", {"return_tensors": True, "repetition_penalty": 2.0}),
        ("one", {"prefix": "two ", "skip_special_tokens": False}),
        ("one two", {"max_new_tokens": None, "max_length": 10, "truncation": True}),
        ("one", {"stop_sequence": "e", "eos_token_id": [2, 9], "pad_token_id": 2}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_outputs_equal_those_of_transformers(pipes, inputs, options):
    ours, theirs = pipes()
    assert ours(inputs, **GREEDY | options) == theirs(inputs, **GREEDY | options)


@pytest.mark.parametrize("options", [GREEDY, {"generation_config": GenerationConfig(**GREEDY)}])
def test_options_may_be_given_when_it_is_built(pipes, options):
    ours, theirs = pipes(**options, return_full_text=False)
    assert list(ours(text for text in TEXTS)) == theirs(TEXTS)


def test_it_samples_by_the_pipelines_own_defaults(pipes, llm):
    ours, _ = pipes(max_new_tokens=8, num_return_sequences=3, return_tensors=True)
    inputs = llm.tokenizer("one", return_tensors="pt")
    torch.manual_seed(0)
    expected = llm.generate(
        **inputs, do_sample=True, temperature=0.7, max_new_tokens=8, num_return_sequences=3
    )
    torch.manual_seed(0)
    assert [record["generated_token_ids"] for record in ours("one")] == expected.tolist()


def test_it_is_built_quietly_and_leaves_the_model_as_it_was(llm, every_log, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    monkeypatch.setattr("transformers.pipelines.base.is_torch_cuda_available", lambda: True)
    pipe = pipeline("text-generation", model=llm)
    assert "not supported" not in every_log.text
    assert (pipe.device, llm.tokenizer.padding_side) == (llm.device, "right")
    assert "'model': 'LLM'" in repr(pipe)
    given = pipeline("text-generation", model=llm, tokenizer=pipe.tokenizer, device="cpu")
    assert given.tokenizer is pipe.tokenizer


def test_other_models_are_treated_as_before(llm, model):
    with pytest.raises(Exception, match="which tokenizer"):
        pipeline("text-generation", model=model)


def test_pipelines_may_be_imported_after_the_model_has_loaded(tiny_llama):
    script = f"""
import sys
from shoal.worker import LLM
llm = LLM({tiny_llama!r}, num_blocks=8, threads=1)
assert "transformers.pipelines" not in sys.modules
import transformers
print(transformers.pipeline("text-generation", llm)("one", max_new_tokens=1))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8")
    assert done.stdout.startswith("[{'generated_text': 'one"), done.stderr
