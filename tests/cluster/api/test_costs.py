"""A request costs what its job does, however it is put."""

import json
import subprocess
import sys
from functools import partial

import pytest

from shoal.engine.options.model import having
from shoal.engine.options.traits import HoldsIds
from tests.cluster.api.costs import HEADROOM, PAIRS, SIZED, chain
from tests.cluster.api.fronts import HELLO, ROOT, wait_for

DRAWN_PAIRS = 12


@pytest.mark.timeout(1200)
def test_ten_times_the_size_costs_about_ten_times_as_much_at_most(tmp_path):
    command = [sys.executable, "-m", "tests.cluster.api.costs", tmp_path, "0", str(DRAWN_PAIRS)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-3000:]
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == len(SIZED) + len(PAIRS) + DRAWN_PAIRS
    for result in results:
        (small_status, small_s), (status, seconds) = result["small"], result["large"]
        assert {small_status, status} <= {200, 400}, result
        assert seconds <= 30 * small_s + 2, result  # CPU time; quadratic work would be 100 times
        assert result["grown"] < HEADROOM, result
    assert sum(result["large"][0] == 200 for result in results) > len(results) / 2


def test_every_option_that_holds_a_list_of_ids_is_among_them():
    single = {"forced_bos_token_id", "decoder_start_token_id"}
    assert {name for name, _ in having(HoldsIds)} - single <= SIZED.keys()


def test_a_schema_that_would_overflow_a_stack_is_served_or_refused(tiny):
    assert tiny.complete(prompt="a", guided_json=chain(1000), max_tokens=4)["choices"]
    assert "nest too deeply" in tiny.refusal(prompt="a", guided_json=chain(20_000))
    assert tiny.complete(prompt="a", guided_regex="ab")["choices"][0]["text"] == "ab"


def test_thousands_of_labels_are_served(tiny):
    labels = [f'label "{number}" é' for number in range(5000)] + ["label"]
    choices = tiny.complete(prompt="a", guided_choice=labels, n=8, max_tokens=30, seed=1)["choices"]
    assert {choice["text"] for choice in choices} <= set(labels)


@pytest.mark.parametrize("strategy", [{"n": 2}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_thousands_of_optional_properties_are_served_beside_the_step_loop(
    tiny, strategy, monkeypatch
):
    from shoal.engine.sampling.grammar_mask import GrammarMask

    method = "make_rows_ahead" if "num_beams" in strategy else "make_ahead"
    make_ahead, aside = getattr(GrammarMask, method), []
    monkeypatch.setattr(GrammarMask, method, lambda *a: aside.append(1) or make_ahead(*a))
    properties = {f"p{number}": {"const": 1} for number in range(3000)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    encode = partial(tiny.model.vocabulary.encode, add_special_tokens=False)
    bias = {encode(letter)[0]: value for letter, value in {'"': 100, ",": -100, " ": -100}.items()}
    body = {"guided_json": schema, "max_tokens": 90, "seed": 1, "logit_bias": bias} | strategy
    for choice in tiny.complete(prompt="a", **body)["choices"]:
        assert json.loads(choice["text"]).keys() <= properties.keys()
    assert aside
    wait_for(lambda: tiny.backend.at_rest)


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_huge_prompt_is_never_tokenized_whole(tiny, monkeypatch, as_chat):
    text = "".join(f"{number} é " for number in range(100_000))
    tokenizer, sizes = tiny.model.vocabulary.tokenizer, []
    source = {"messages": [{"role": "user", "content": text}]} if as_chat else {"prompt": text}
    whole = tiny.http.post("/tokenize", json=source).json()["tokens"]
    encode = type(tokenizer).encode
    monkeypatch.setattr(
        type(tokenizer), "encode", lambda s, t, **k: sizes.append(len(t)) or encode(s, t, **k)
    )
    assert "maximum context length is 2048" in tiny.refusal(**source)
    path = "/v1/chat/completions" if as_chat else "/v1/completions"
    assert tiny.http.post(
        path, json=source | {"truncate_prompt_tokens": 99, "max_tokens": 1}
    ).is_success
    assert tiny.backend.submitted[-1].prompt_ids == whole[-99:]
    assert sum(sizes) < len(text) / 8
    sizes.clear()
    cut = {"truncate_prompt_tokens": 99, "truncation_side": "right", "max_tokens": 1}
    assert tiny.http.post(path, json=source | cut).is_success
    assert tiny.backend.submitted[-1].prompt_ids == whole[:99]
    assert sum(sizes) < len(text) / 8


def test_every_part_of_a_chat_counts_against_max_prompt_chars(serve):
    fronts, long = serve(limits={"max_prompt_chars": 100}), "a" * 101
    calls = [[{"function": {"name": "f", "arguments": given}}] for given in (long, {"a": long})]
    for fields in [{"name": long}, {"reasoning": long}, *({"tool_calls": c} for c in calls)]:
        messages = [*HELLO, {"role": "assistant", **fields}]
        assert "max_prompt_chars" in fronts.refusal(messages=messages)


def test_log_probabilities_that_are_held_are_bounded_and_unchanged(serve, tiny):
    fronts = serve(tiny.backend, limits={"max_reply_logprobs": 2000})
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 9, "ignore_eos": True, "seed": 1}
    assert "max_reply_logprobs" in fronts.refusal(max_tokens=201, **body)
    events = fronts.events(max_tokens=201, **body)
    parts = [event["choices"][0]["logprobs"] for event in events]
    streamed = [entry for part in parts if part for entry in part["content"]]
    assert (
        fronts.chat(max_tokens=200, **body)["choices"][0]["logprobs"]["content"] == streamed[:200]
    )
    wait_for(lambda: not fronts.service._held.by_share)
