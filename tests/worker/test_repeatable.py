"""The same request gives the same bits, whatever else is running or cached."""

import random

import pytest

from shoal.worker import LLM
from tests.models import SMOLLM

PROMPT = random.Random(0).choices(range(1000, 30000), k=70)
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "logprobs": 3, "ignore_eos": True}


def answer(handle):
    result = handle.result()
    return result.token_ids, result.logprobs


@pytest.fixture(scope="module")
def roomy():
    with LLM(SMOLLM, dtype="bfloat16", num_blocks=256) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(roomy):
    return answer(roomy.submit(PROMPT, max_new_tokens=16, **SEEDED))


def test_from_the_prefix_cache(roomy, alone):
    handle = roomy.submit(PROMPT, max_new_tokens=16, **SEEDED)
    assert answer(handle) == alone
    assert handle.result().cached_tokens == 64


def test_among_31_others(roomy, alone):
    for i in range(31):
        options = {"temperature": i % 3, "logprobs": i % 5 or None, "top_k": i}
        roomy.submit([2000 + i] * (1 + i % 7), max_new_tokens=4 + i % 13, **options)
    assert answer(roomy.submit(PROMPT, max_new_tokens=16, cache_salt="cold", **SEEDED)) == alone


def test_under_speculation(roomy, alone):
    handle = roomy.submit(
        PROMPT,
        max_new_tokens=16,
        assistant_early_exit=1,
        assistant_confidence_threshold=0,
        num_assistant_tokens=2,
        **SEEDED,
    )
    assert answer(handle) == alone


def test_in_small_chunks_and_after_preemption_on_one_thread(alone):
    settings = {"block_size": 4, "num_blocks": 24, "max_batch_tokens": 13, "prefix_caching": False}
    with LLM(SMOLLM, dtype="bfloat16", threads=1, admission_margin=0, **settings) as cramped:
        cramped.submit([5] * 4, max_new_tokens=24, ignore_eos=True)
        assert answer(cramped.submit(PROMPT, max_new_tokens=16, **SEEDED)) == alone
        assert cramped.stats().preemptions
