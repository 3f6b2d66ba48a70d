"""The same request gives the same bits, whatever else is running or cached."""

import random
from itertools import count

import pytest

from shoal.engine.decoding.drafting.governor import Governor
from shoal.worker import LLM, startup
from tests.models import save_tiny_model
from tests.worker.gate import Gate

# A real model's widths, so that the kernels split their work between tiles and threads.
WIDE = {
    "vocab_size": 8192,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 3,
    "num_attention_heads": 9,
    "head_dim": 64,
    "initializer_range": 0.05,
}
PROMPT = random.Random(0).choices(range(3, WIDE["vocab_size"]), k=70)
NUM_NEW_TOKENS = 16
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "logprobs": 3, "ignore_eos": True}


def ask(llm, **options):
    return llm.submit(PROMPT, max_new_tokens=NUM_NEW_TOKENS, **SEEDED, **options)


def answer(handle):
    result = handle.result()
    return result.token_ids, result.logprobs


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("wide"), **WIDE)
    return folder


@pytest.fixture(scope="module")
def roomy(wide):
    sizes = {"num_blocks": 256, "max_batch_tokens": 256}
    with LLM(wide, dtype="bfloat16", threads=2, speculation="off", **sizes) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(roomy):
    return answer(ask(roomy))


def test_from_the_prefix_cache(roomy, alone):
    handle = ask(roomy)
    assert answer(handle) == alone
    assert handle.result().cached_tokens == 64


def test_among_31_others(roomy, alone):
    gate, before = Gate(), roomy.stats()
    roomy.submit([5], max_new_tokens=1, logits_processor=[gate])
    assert gate.reached.wait(60)
    others = []
    for i in range(31):
        options = {"temperature": i % 3, "logprobs": i % 5 or None, "top_k": i, "ignore_eos": True}
        others.append(roomy.submit([2000 + i] * (1 + i % 7), max_new_tokens=4 + i % 13, **options))
    handle = ask(roomy, cache_salt="cold")
    gate.opened.set()

    assert answer(handle) == alone
    assert handle.result().cached_tokens == 0
    assert all(other.result().finish_reason == "length" for other in others)
    assert roomy.stats().steps - before.steps == 1 + NUM_NEW_TOKENS, "the others had their own"


@pytest.mark.parametrize("speculation", ["auto", False], ids=["auto", "YAML's off"])
def test_under_the_engines_own_drafts(wide, roomy, speculation, monkeypatch):
    monkeypatch.setattr(startup, "Governor", lambda *given: Governor(*given, count().__next__))
    looping = {"allowed_token_ids": [7, 8], "logit_bias": {7: 3.0}}
    with LLM(wide, dtype="bfloat16", threads=1, num_blocks=64, speculation=speculation) as llm:
        assert answer(ask(llm, **looping)) == answer(ask(roomy, **looping))
        assert bool(llm.stats().accepted_tokens) == (speculation == "auto")


@pytest.mark.parametrize("agrees", [False, True])
def test_under_speculation(roomy, alone, agrees):
    drafter = {"assistant_model": roomy} if agrees else {"assistant_early_exit": 1}
    before = roomy.stats()
    handle = ask(roomy, assistant_confidence_threshold=0, num_assistant_tokens=2, **drafter)
    assert answer(handle) == alone
    drafted = roomy.stats().drafted_tokens - before.drafted_tokens
    accepted = roomy.stats().accepted_tokens - before.accepted_tokens
    assert drafted >= NUM_NEW_TOKENS // 2
    assert (accepted == drafted) == agrees


def test_in_small_chunks_and_after_preemption_on_one_thread(wide, alone):
    settings = {"block_size": 4, "num_blocks": 24, "max_batch_tokens": 13, "prefix_caching": False}
    with LLM(wide, dtype="bfloat16", threads=1, admission_margin=0, **settings) as cramped:
        gate = Gate()
        cramped.submit([5] * 4, max_new_tokens=24, ignore_eos=True, logits_processor=[gate])
        handle = ask(cramped)  # the later of the two, and so the one to be preempted
        gate.opened.set()
        assert answer(handle) == alone
        assert cramped.stats().preemptions
