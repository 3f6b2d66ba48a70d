"""The request fields and reply shapes that vLLM's clients rely on."""

import re
from contextlib import closing
from importlib.metadata import version

import pytest
from tokenizers.processors import TemplateProcessing

from shoal.protos import generation_pb2 as pb
from tests.cluster.api.backends import ScriptedBackend
from tests.cluster.api.fronts import HELLO, Fronts
from tests.models import BOS, EOS, TINY, byte_tokenizer

ALLOWED = [40, 41, 77]
IDS = {"prompt": [5, 40, 41, 77, 5, 40], "max_tokens": 12, "return_token_ids": True}
THINKS = (
    "{% for m in messages %}{{ m.role }}:{% if m.reasoning_content %}<think>"
    "{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def token_ids(reply):
    return [choice["token_ids"] for choice in reply["choices"]]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1.5, "top_k": 2, "n": 3},
        {"temperature": 0, "logit_bias": {"9": 100}, "forced_eos_token_id": EOS},
        {"use_beam_search": True, "n": 5},
        {"num_beams": 2, "temperature": 1},
    ],
)
def test_only_allowed_tokens_are_chosen(tiny, options):
    choices = token_ids(tiny.complete(**IDS, **options, allowed_token_ids=ALLOWED))
    assert [len(ids) for ids in choices] == [12] * options.get("n", 1)
    assert {token for ids in choices for token in ids} <= {*ALLOWED}


def test_allowed_tokens_keep_the_models_order_of_preference(tiny):
    body = IDS | {"temperature": 0}
    others = [token for token in range(TINY["vocab_size"]) if token not in ALLOWED]
    expected = token_ids(tiny.complete(**body, suppress_tokens=others))
    assert token_ids(tiny.complete(**body, allowed_token_ids=ALLOWED)) == expected


def test_speculating_and_resuming_give_the_same_allowed_tokens(tiny):
    options = {"allowed_token_ids": ALLOWED, "max_new_tokens": 12, "temperature": 1, "seed": 3}

    def generate(resume=None, **more):
        request = {"token_ids": IDS["prompt"], "options": options | more, "resume": resume}
        replies = tiny.stub.GenerateStream(pb.GenerateRequest(**request))
        return [
            token for reply in replies for choice in reply.choices for token in choice.token_ids
        ]

    whole, drafted = generate(), tiny.backend.engine.loop.stats().drafted_tokens
    assert len(whole) == 12
    assert {*whole} <= {*ALLOWED}
    assert generate(prompt_lookup_num_tokens=3) == whole
    assert tiny.backend.engine.loop.stats().drafted_tokens > drafted
    assert generate({"choices": [{"token_ids": whole[:5]}]}) == whole[5:]


def test_a_structured_output_takes_only_allowed_tokens_and_still_ends(tiny):
    allowed = byte_tokenizer().encode("b9")
    [choice] = tiny.complete(**IDS, guided_regex="[a-c]{4}", allowed_token_ids=allowed)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("bbbb", "stop")
    refusal = tiny.refusal(**IDS, guided_regex="[x-z]", allowed_token_ids=allowed)
    assert "no token can be chosen" in refusal


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids: .*at least 1"),
        ({"allowed_token_ids": [259]}, "allowed_token_ids .*outside the vocabulary"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: .*or -1"),
        ({"truncate_prompt_tokens": -2}, "truncate_prompt_tokens"),
        ({"truncation_side": "middle"}, "truncation_side"),
        ({"logprobs": -2}, "logprobs"),
        ({"logprobs": -1}, "259 alternatives .*limits.max_logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs: 259 alternatives"),
        ({"prompt_logprobs": 1, "logprobs": 2, "echo": True}, "must equal logprobs"),
    ],
)
def test_a_bad_value_is_named(tiny, fields, complaint):
    assert re.search(complaint, tiny.refusal(**IDS, **fields))


def test_minus_one_asks_for_every_alternative_where_the_limits_allow(tiny, tiny_llama):
    limits = {"max_logprobs": 259, "max_prompt_logprobs": 8000}
    with closing(Fronts(tiny.backend, tiny_llama, limits=limits)) as fronts:
        chat = fronts.chat(max_tokens=1, logprobs=True, top_logprobs=-1, prompt_logprobs=-1)
        assert len(chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 259
        assert {len(entry) for entry in chat["prompt_logprobs"][1:]} == {259}
        [choice] = fronts.complete(prompt=[5, 6], max_tokens=1, logprobs=-1, echo=True)["choices"]
        assert [len(top or ()) for top in choice["logprobs"]["top_logprobs"]] == [0, 259, 259]
        assert "max_prompt_logprobs" in fronts.refusal(prompt=[5] * 40, prompt_logprobs=-1)


@pytest.fixture(scope="module")
def wrapping(tiny_llama, tmp_path_factory):
    """Fronts whose tokenizer puts BOS and EOS around a text."""
    tokenizer, folder = byte_tokenizer(), tmp_path_factory.mktemp("wrapping")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer.save_pretrained(folder)
    with closing(Fronts(ScriptedBackend([]), tiny_llama, tokenizer=str(folder))) as fronts:
        yield fronts


@pytest.mark.parametrize(
    ("kept", "side", "prompt", "echo"),
    [
        (4, "right", "<s>ab</s>", "ab"),
        (4, "left", "<s>ef</s>", "ef"),
        (4, None, "<s>ef</s>", "ef"),
        (2, "left", "<s></s>", ""),
        (1, "right", "<s>", "<s>"),
        (99, "right", "<s>abcdef</s>", "abcdef"),
        (-1, "right", "<s>abcdef</s>", "abcdef"),
    ],
)
def test_a_cut_text_keeps_the_tokens_around_it(wrapping, kept, side, prompt, echo):
    cut = {"truncate_prompt_tokens": kept, "truncation_side": side}
    [choice] = wrapping.complete(prompt="abcdef", echo=True, return_token_ids=True, **cut)[
        "choices"
    ]
    assert (wrapping.model.vocabulary.decode(choice["prompt_token_ids"]), choice["text"]) == (
        prompt,
        echo,
    )


@pytest.mark.parametrize(("max_tokens", "kept"), [(None, 2032), (0, 2048), (8, 2040), (9999, 1024)])
def test_minus_one_keeps_what_fits_beside_the_output(wrapping, max_tokens, kept):
    prompt = [3 + index % 251 for index in range(3000)]
    for side, expected in (("left", prompt[-kept:]), ("right", prompt[:kept])):
        cut = {"truncate_prompt_tokens": -1, "truncation_side": side}
        wrapping.complete(prompt=prompt, max_tokens=max_tokens, **cut)
        assert wrapping.backend.submitted[-1].prompt_ids == expected


def test_a_chat_echoes_the_message_that_it_continues(tiny):
    body = {"temperature": 0, "max_tokens": 3, "allowed_token_ids": byte_tokenizer().encode("x")}
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}], **body}
    begun["continue_final_message"] = True

    def contents(**fields):
        return [choice["message"]["content"] for choice in tiny.chat(**fields)["choices"]]

    assert contents(**begun, echo=True, n=2) == ["Hixxx", "Hixxx"]
    assert contents(**begun) == contents(**body, echo=True) == ["xxx"]
    deltas = [event["choices"][0]["delta"] for event in tiny.events(**begun, echo=True)]
    assert "".join(delta.get("content", "") for delta in deltas) == "Hixxx"
    begun["messages"][-1]["content"] = "a" * 2**18
    assert "max_body_size" in tiny.refusal(**begun, echo=True, n=100, truncate_prompt_tokens=9)


def test_reasoning_can_be_left_out(serve):
    script = ScriptedBackend(["<think>", "Hm.", "</think>", "Yes"])
    fronts = serve(script, chat_template=THINKS, reasoning_format="think")
    assert fronts.chat()["choices"][0]["message"]["reasoning"] == "Hm."
    message = fronts.chat(include_reasoning=False)["choices"][0]["message"]
    assert (message["content"], message["reasoning"], message["reasoning_content"]) == (
        "Yes",
        None,
        None,
    )
    events = str(fronts.events(messages=HELLO, include_reasoning=False))
    assert "Yes" in events
    assert "Hm." not in events


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_client_finds_vllms_fields_and_can_send_the_reply_back(tiny):
    client, asked = tiny.openai, {"model": tiny.model.name, "max_tokens": 2}
    choice = client.completions.create(prompt="a", **asked).choices[0]
    assert choice.prompt_logprobs is choice.prompt_token_ids is choice.token_ids is None
    chat = client.chat.completions.create(messages=HELLO, **asked)
    assert chat.prompt_logprobs is chat.prompt_token_ids is chat.kv_transfer_params is None
    assert chat.choices[0].token_ids is chat.choices[0].message.reasoning is None
    assert chat.usage.completion_tokens_details.reasoning_tokens == 0
    history = [*HELLO, chat.choices[0].message, *HELLO]
    for chunk in client.chat.completions.create(messages=history, stream=True, **asked):
        assert chunk.choices[0].stop_reason is chunk.choices[0].token_ids is None


@pytest.mark.parametrize(("strict", "lenient"), [(True, False), (False, True), (None, True)])
def test_a_schema_is_lenient_unless_it_is_strict(wrapping, strict, lenient):
    named = {"name": "answer", "schema": {"type": "integer"}, "strict": strict}
    wrapping.complete(prompt="a", response_format={"type": "json_schema", "json_schema": named})
    assert wrapping.backend.submitted[-1].options.structured_output.lenient is lenient


def test_the_version_is_told_to_whoever_has_a_key(serve):
    http = serve(api_key="key").http
    assert http.get("/version").status_code == 401
    reply = http.get("/version", headers={"authorization": "Bearer key"})
    assert reply.json() == {"version": version("shoal-serve")}
