import pytest
import torch
from openai.types import Completion
from transformers import AutoModelForCausalLM

from tests.models import EOS

GREEDY = {"temperature": 0, "return_token_ids": True}
PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama).eval()


def generated(oracle, prompt, **options):
    return oracle.generate(torch.tensor([prompt]), **options)[:, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5},
        {"sequence_bias": [[[7], 9.0]], "bad_words_ids": [[7, 7]], "use_cache": True},
        {"guidance_scale": 2.0},
    ],
)
def test_options_by_transformers_names_give_its_tokens(tiny, oracle, options):
    options = options | {"max_new_tokens": 12, "min_new_tokens": 12}
    reply = tiny.complete(prompt=PROMPT, **GREEDY, **options)
    assert [c["token_ids"] for c in reply["choices"]] == generated(oracle, PROMPT, **options)


def test_a_reply_has_openais_shape_and_defaults(tiny):
    reply = tiny.complete(prompt="Hello", ignore_eos=True, max_tokens=None, user="me", store=False)
    completion = Completion.model_validate(reply, strict=True)
    assert completion.choices[0].finish_reason == "length"
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (5, 16)
    assert tiny.backend.submitted[-1].options.samples
    assert tiny.backend.submitted[-1].options.top_k is None


def test_a_list_of_prompts_numbers_choices_by_prompt_and_counts_each_prompt_once(tiny):
    settings = {"n": 3, "seed": 5, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    prompts = [[5, 6, 7], [8, 9]]
    together = tiny.complete(prompt=prompts, **settings)
    alone = [c for p in prompts for c in tiny.complete(prompt=p, **settings)["choices"]]
    assert [c["index"] for c in together["choices"]] == list(range(6))
    assert [c["token_ids"] for c in together["choices"]] == [c["token_ids"] for c in alone]
    assert together["usage"]["prompt_tokens"] == 5
    assert together["usage"]["completion_tokens"] == 36


def test_equal_prompts_with_no_seed_are_sampled_apart(tiny):
    first, second = tiny.complete(prompt=["a", "a"], temperature=5, ignore_eos=True)["choices"]
    assert first["text"] != second["text"]


def test_a_stream_joins_up_to_the_unstreamed_reply(tiny):
    body = {"prompt": "é漢🙂", "n": 2, "seed": 1, "max_tokens": 60, "logprobs": 2, "echo": True}
    whole = tiny.complete(**body)
    *events, last = tiny.events(**body, stream_options={"include_usage": True})
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    assert all(event["usage"] is None for event in events)
    for choice in whole["choices"]:
        parts = [c for e in events for c in e["choices"] if c["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        for field, values in choice["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][field]] == values
        reasons = [part["finish_reason"] for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [choice["finish_reason"]]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_a_forward_pass_does_even_when_cached(tiny, oracle, max_tokens):
    ids = torch.tensor(PROMPT)
    with torch.no_grad():
        logprobs = oracle(ids[None]).logits[0].log_softmax(-1)
    expected = logprobs[:-1].gather(1, ids[1:, None]).flatten().tolist()
    body = {"prompt": PROMPT, "cache_salt": f"echo {max_tokens}"}
    for _ in range(2):
        reply = tiny.complete(**body, echo=True, logprobs=1, max_tokens=max_tokens)
        plain = tiny.complete(**body, max_tokens=1)
        assert plain["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
        scored = reply["choices"][0]["logprobs"]
        assert {len(values) for values in scored.values()} == {len(PROMPT) + max_tokens}
        assert scored["token_logprobs"][0] is scored["top_logprobs"][0] is None
        assert scored["token_logprobs"][1 : len(PROMPT)] == pytest.approx(expected, abs=1e-4)
        assert max(scored["top_logprobs"][1].values()) == pytest.approx(
            logprobs[0].max().item(), abs=1e-4
        )


def test_text_offsets_point_into_the_text(tiny):
    reply = tiny.complete(prompt="aé b", echo=True, logprobs=0, guided_regex="xé")
    (choice,) = reply["choices"]
    assert choice["text"] == "aé bxé"
    assert choice["logprobs"]["text_offset"][:8] == [0, 1, 1, 2, 3, 4, 5, 5]
    assert choice["logprobs"]["tokens"][:4] == ["a", r"bytes:\xc3", r"bytes:\xa9", " "]


def test_prompt_logprobs_come_in_vllms_shape(tiny):
    reply = tiny.complete(prompt=[5, 6], prompt_logprobs=2, max_tokens=1)
    first, second = reply["choices"][0]["prompt_logprobs"]
    assert first is None
    assert second["6"].keys() == {"logprob", "rank", "decoded_token"}
    assert {1, 2} <= {entry["rank"] for entry in second.values()}


def test_eos_is_among_the_ids_but_not_in_the_text(tiny):
    (choice,) = tiny.complete(prompt="a", logit_bias={str(EOS): 100}, **GREEDY)["choices"]
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [EOS], "stop")


def test_no_part_of_a_stop_string_is_streamed(gpt2):
    body = {"prompt": "1, 2, 3, 4,", "temperature": 0, "stop": ["6, 7", "5, 9"]}
    assert "".join(e["choices"][0]["text"] for e in gpt2.events(**body)) == " 5, "
    (choice,) = gpt2.complete(**body, include_stop_str_in_output=True)["choices"]
    assert (choice["text"], choice["stop_reason"]) == (" 5, 6, 7", "6, 7")
    (cut,) = gpt2.complete(**body, max_tokens=3)["choices"]
    assert (cut["text"], cut["finish_reason"]) == (" 5, 6", "length")


def test_bad_words_are_banned_with_or_without_a_space(gpt2):
    body = {"prompt": "He moved from Los Angeles to New", "temperature": 0, "max_tokens": 1}
    assert gpt2.complete(**body)["choices"][0]["text"] == " York"
    assert gpt2.complete(**body, bad_words=["York"])["choices"][0]["text"] != " York"


def test_lengths_around_the_context_limit(tiny):
    limit = tiny.backend.max_model_len
    reply = tiny.complete(prompt=[5] * (limit - 1), max_tokens=10**12, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 1
    assert reply["choices"][0]["finish_reason"] == "length"
    for length in (limit, limit + 1):
        reply = tiny.http.post("/v1/completions", json={"prompt": [5] * length, "stream": True})
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (400, "context_length_exceeded")
        assert f"{length} tokens" in error["message"]
        assert f"{limit} tokens" in error["message"]
    kept = tiny.complete(prompt=[5] * (limit + 1), truncate_prompt_tokens=4, max_tokens=1)
    assert kept["usage"]["prompt_tokens"] == 4


def test_usage_reports_cached_tokens_within_one_salt(tiny):
    def cached(salt):
        usage = tiny.complete(prompt=[9] * 40, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [259]}, "259"),
        ({"prompt": [-1]}, "-1"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": 3, "max_new_tokens": 4}, "twice"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "0.5"}, "temperature"),
        ({"top_k": True}, "top_k"),
        ({"ignore_eos": "yes"}, "ignore_eos"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"n": 0}, "n"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"penalty_alpha": 0.6}, "penalty_alpha"),
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"stream_options": {"usage": True}}, "stream_options.usage"),
        ({"guided_json": {"type": "nonsense"}}, "nonsense"),
        ({"guided_json": "{", "stream": True}, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "one of"),
        ({"logits_processors": ["os.system"]}, "os.system"),
        ({"request_id": "a\nb"}, "request_id"),
    ],
)
def test_a_bad_request_is_refused_by_name(tiny, body, named):
    assert named in tiny.refusal(**{"prompt": "a"} | body)


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 100_000,
     b'{"prompt": "a", "top_p": NaN}', b'{"prompt": "a", "temperature": 1e999}'],
    ids=range(8),
)  # fmt: skip
def test_a_body_that_is_not_a_json_object_is_refused(tiny, content):
    reply = tiny.http.post("/v1/completions", content=content)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_plugin_that_raises_fails_its_own_request_with_no_stack_trace(tiny):
    reply = tiny.http.post("/v1/completions", json={"prompt": "a", "logits_processors": ["raises"]})
    assert reply.is_error
    assert "raises" in reply.json()["error"]["message"]
    assert "Traceback" not in reply.text
    assert tiny.complete(prompt="a", max_tokens=1.0)["usage"]["completion_tokens"] == 1
