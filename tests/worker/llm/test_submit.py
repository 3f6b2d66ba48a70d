"""`submit` and `generate_batch`."""

import asyncio
import gc
import threading

import numpy as np
import pytest
import torch

from shoal.engine import SchedulingPolicy
from shoal.engine.errors import Cancelled, InvalidRequest, SetupError, Unavailable
from shoal.worker import LLM
from tests.worker.gate import Gate

ENDLESS = {"ignore_eos": True, "max_new_tokens": 10**6}


def test_deltas_join_to_the_result(llm):
    handle = llm.submit([{"role": "user", "content": "hi"}], max_new_tokens=30, temperature=1.0)
    deltas, result = list(handle), handle.result()
    assert "".join(delta.text for delta in deltas) == result.text
    assert result.text == llm.tokenizer.decode(result.token_ids, skip_special_tokens=True)
    again = llm.submit(result.prompt_ids, max_new_tokens=30, temperature=1.0, seed=result.seed)
    assert again.result().token_ids == result.token_ids


def test_generate_takes_stop_too(llm):
    ask = {**llm.tokenizer("x", return_tensors="pt"), "max_new_tokens": 40, "min_new_tokens": 40}
    whole = llm.generate(**ask)[0].tolist()
    stop = next(filter(str.isalnum, llm.tokenizer.decode(whole[-40:])))
    stopped = llm.generate(**ask, stop=stop)[0].tolist()
    assert stopped == llm.generate(**ask, stop_strings=stop)[0].tolist() != whole


def test_stop_and_stop_strings_both_count(llm):
    text = llm.submit("x", max_new_tokens=40, ignore_eos=True).result().text
    first = next(character for character in text if character.isascii())
    for options in (
        {"stop": first, "stop_strings": ["never"]},
        {"stop": ["never"], "stop_strings": first},
        {"stop": iter([first]), "stop_strings": frozenset(["never"])},
    ):
        handle = llm.submit("x", max_new_tokens=40, ignore_eos=True, **options)
        assert handle.result().choices[0].stop_reason == first


async def test_asyncio(llm):
    handles = [llm.submit("abc", max_new_tokens=5, ignore_eos=True) for _ in range(3)]
    streamed = [token async for delta in handles[0] for token in delta.token_ids]
    assert [result.token_ids for result in await asyncio.gather(*handles)] == [streamed] * 3


async def test_cancelling_a_task_cancels_its_request(llm):
    gate = Gate()
    handle = llm.submit("abc", logits_processor=[gate], **ENDLESS)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(handle, 0.01)
    gate.opened.set()
    with pytest.raises(Cancelled):
        handle.result()
    assert list(handle) == []
    await llm.submit("x", max_new_tokens=1)
    assert llm.stats().free_blocks == llm.stats().total_blocks


def test_log_probabilities_are_the_models_own(tiny_llama, model, request):
    llm = LLM(tiny_llama, max_batch_tokens=50)
    request.addfinalizer(llm.close)
    options = {"max_new_tokens": 4, "logprobs": 3, "prompt_logprobs": 2, "repetition_penalty": 9.0}
    for _ in range(2):  # the second time, the prompt is cached
        result = llm.submit("ab" * 70, **options, temperature=0.5, ignore_eos=True).result()
        assert llm.submit("ab" * 70, max_new_tokens=1).result().cached_tokens
        token_ids = result.prompt_ids + result.token_ids
        expected = model(torch.tensor([token_ids])).logits[0].log_softmax(-1).detach()
        first, *entries = result.prompt_logprobs + result.logprobs
        assert first is None
        for entry, token_id, row in zip(entries, token_ids[1:], expected[:-1], strict=True):
            assert entry.token_id == token_id
            assert entry.logprob == pytest.approx(row[token_id].item(), abs=1e-3)
            assert [i for i, _ in entry.top] == row.topk(len(entry.top)).indices.tolist()
    processed = llm.submit(
        "a", max_new_tokens=1, logprobs=2, processed_logprobs=True, top_k=1, do_sample=True
    )
    assert [value for _, value in processed.result().logprobs[0].top] == [0, -9999]


def test_generate_batch_keeps_order_and_isolates_failures(llm, capsys):
    prompts = ["a" * 50, [999], "b", [5, np.int64(6)]]
    results = llm.generate_batch(prompts, max_new_tokens=4, return_exceptions=True)
    assert isinstance(results[1], InvalidRequest)
    for index in (0, 2, 3):
        assert results[index].text == llm.submit(prompts[index], max_new_tokens=4).result().text
    assert "4/4" in capsys.readouterr().err
    with pytest.raises(InvalidRequest, match="prompt 1"):
        llm.generate_batch(prompts, progress_bar=False)
    with pytest.raises(InvalidRequest, match="list of prompts"):
        llm.generate_batch(llm.tokenizer(["a", "b"]))


def test_an_item_of_a_batch_brings_options_of_its_own(llm):
    chat = [{"role": "user", "content": "Hi"}]
    sampled = {"temperature": 2.0, "seed": 7, "num_return_sequences": 2}
    items = [
        "a",
        {"prompt": "a", "max_new_tokens": 2},
        {"prompt": [5, 6], "max_length": 9},
        {"messages": chat, "prompt": None, "max_new_tokens": None, **sampled},
        {"prompt": "a", "max_new_tokns": 1},
        {"prompt": "a", "messages": chat},
        *chat,
    ]
    shared = {"max_new_tokens": 4, "ignore_eos": True}
    results = llm.generate_batch(items, **shared, progress_bar=False, return_exceptions=True)
    assert [len(result.token_ids) for result in results[:4]] == [4, 2, 7, 4]
    assert results[3].choices == llm.submit(chat, **shared, **sampled).result().choices
    causes = ["did you mean 'max_new_tokens'", 'either "prompt" or "messages"', "a chat is one"]
    assert all(cause in str(error) for cause, error in zip(causes, results[4:], strict=True))
    assert items[1] == {"prompt": "a", "max_new_tokens": 2}


def test_a_users_policy_decides_the_order(tiny_llama):
    class ShortestFirst(SchedulingPolicy):
        def rank(self, ticket):
            return ticket.prompt_len

    gate, order = Gate(), []

    def note(input_ids, scores):
        order.append(input_ids.shape[1])
        return scores

    with LLM(tiny_llama, scheduler=ShortestFirst(), max_running=1) as llm:
        llm.submit("x", max_new_tokens=1, logits_processor=[gate])
        assert gate.reached.wait(60)
        handles = [
            llm.submit("y" * n, max_new_tokens=1, logits_processor=[note]) for n in (9, 2, 5)
        ]
        gate.opened.set()
        for handle in handles:
            handle.result()
    assert order == [2, 5, 9]


def test_closing_fails_open_requests_and_dropping_ends_the_thread(tiny_llama):
    before = set(threading.enumerate())
    with LLM(tiny_llama, max_running=1) as llm:
        handles = [llm.submit("x", **ENDLESS) for _ in range(20)]
    with pytest.raises(Unavailable, match="closed"):
        handles[-1].result(timeout=60)
    with pytest.raises(Unavailable, match="closed"):
        llm.submit("x")
    LLM(tiny_llama).submit("x", max_new_tokens=1).result()
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("shoal"):  # a library may have started one of its own
            thread.join(60)
            assert not thread.is_alive()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 3}, "block_size"),
        ({"scheduler": SchedulingPolicy}, "an instance"),
        ({"num_block": 3}, "num_block"),
        ({"logits_processors": {"x": "no.such:thing"}}, "logits_processors.x"),
    ],
)
def test_bad_settings_name_the_key(tiny_llama, settings, message):
    with pytest.raises(SetupError, match=message):
        LLM(tiny_llama, **settings)
