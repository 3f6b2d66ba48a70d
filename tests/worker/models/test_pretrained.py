"""Real checkpoints, through the whole engine."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from shoal.worker import LLM
from tests.hub_models import GPT2
from tests.worker.driver import Driver, expected_logits
from tests.worker.threads import ThreadRanks

PROMPT = (
    "Translate to German: The harbour was quiet that morning, and the boats that had gone out "
    "before dawn were already coming back with"
)


def assert_float32_tokens_equal_transformers(name, auto, chunk):
    model = auto.from_pretrained(name, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=8)
    with LLM(name, dtype="float32", device="cpu", max_batch_tokens=chunk) as llm:
        assert llm.generate(**inputs, max_new_tokens=8).tolist() == expected.tolist()
    if not model.config.is_encoder_decoder:
        for ranks in (2, 3):
            (logits,) = Driver(ThreadRanks(name, ranks), expected[:, :-1].tolist()).logits(tail=1)
            assert logits[-8:].argmax(1).tolist() == expected[0, -8:].tolist()


@pytest.mark.parametrize(
    ("name", "auto", "chunk"),
    [(GPT2, AutoModelForCausalLM, 16), ("google/flan-t5-small", AutoModelForSeq2SeqLM, None)],
)
def test_a_model_from_the_hub_gives_transformers_tokens(name, auto, chunk):
    assert_float32_tokens_equal_transformers(name, auto, chunk)


def test_a_chat_model_gives_transformers_tokens(chat_model):
    assert_float32_tokens_equal_transformers(chat_model, AutoModelForCausalLM, 16)


def test_bfloat16_logits_are_no_further_from_float32_than_transformers_own(chat_model):
    sequences = [AutoTokenizer.from_pretrained(chat_model)(PROMPT).input_ids]
    (exact,), (theirs,) = (
        expected_logits(AutoModelForCausalLM.from_pretrained(chat_model, dtype=dtype), sequences)
        for dtype in (torch.float32, torch.bfloat16)
    )
    for ranks in (1, 2):
        runner = ThreadRanks(chat_model, ranks, "bfloat16")
        if not runner.ranks[0].kernels.repeatable:
            pytest.skip("the promise is about the tuned kernels")
        (ours,) = Driver(runner, sequences).logits()
        assert (ours - exact).norm() <= (theirs - exact).norm()
        assert (ours - exact).abs().max() <= (theirs - exact).abs().max()
