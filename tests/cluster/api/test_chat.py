import json
import sys
from contextlib import closing
from typing import Literal

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel
from tokenizers.processors import TemplateProcessing

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from tests.cluster.api.backends import EngineBackend, ScriptedBackend
from tests.cluster.api.fronts import HELLO, WEATHER, WEATHER_CALL, Fronts
from tests.engine.chat.templates import UNREADABLE
from tests.models import BOS, byte_tokenizer, save_tiny_model

TIME = {"type": "function", "function": {"name": "get_time"}}
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
HERMES_TEMPLATE = "{{ tools | tojson }}<tool_call>{{ messages | tojson }}"
LLAMA_TEMPLATE = "{{ tools | tojson }}ipython" + TURNS
THINKING = TURNS + "{# </think> #}{% if enable_thinking %}<think>\n{% endif %}"


@pytest.fixture(params=["tiny", "real_chat"])
def either(request):
    """Fronts over the tiny model, and then over a real chat model."""
    return request.getfixturevalue(request.param)


def prompt_of(fronts):
    return fronts.model.vocabulary.decode(fronts.backend.submitted[-1].prompt_ids)


def test_replies_and_chunks_have_openais_shapes(either):
    body = {"temperature": 0, "max_completion_tokens": 6, "logprobs": True, "top_logprobs": 2}
    body["guided_regex"] = "[a-z]{200}"  # a random model's bytes are seldom whole characters
    whole = ChatCompletion.model_validate(either.chat(**body), strict=True)
    events = either.events(messages=HELLO, **body, stream_options={"include_usage": True})
    *chunks, last = [ChatCompletionChunk.model_validate(event, strict=True) for event in events]
    (choice,) = whole.choices
    deltas = [chunk.choices[0] for chunk in chunks]
    assert deltas[0].delta.role == "assistant"
    assert "".join(d.delta.content or "" for d in deltas) == choice.message.content
    tokens = choice.logprobs.content
    assert [t for d in deltas if d.logprobs for t in d.logprobs.content] == tokens
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    assert [len(token.top_logprobs) for token in tokens] == [2] * 6
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 6


def test_prompt_ids_equal_apply_chat_templates_with_one_bos(serve, tiny_llama, tmp_path):
    tokenizer = byte_tokenizer()
    processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.backend_tokenizer.post_processor = processor
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").symlink_to(f"{tiny_llama}/config.json")
    fronts = serve(model=str(tmp_path))
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert fronts.chat(return_token_ids=True)["prompt_token_ids"] == expected
    assert expected[1] != BOS
    for body, ids in [({}, [BOS, 67]), ({"add_special_tokens": False}, [67])]:
        assert fronts.http.post("/tokenize", json={"prompt": "a", **body}).json()["tokens"] == ids


def test_a_stream_has_prompt_ids_where_the_whole_reply_has_them(serve):
    fronts = serve()
    whole = fronts.chat(return_token_ids=True)
    first, *_ = events = fronts.events(messages=HELLO, return_token_ids=True)
    assert first["prompt_token_ids"] == whole["prompt_token_ids"]
    streamed = [token for event in events for token in event["choices"][0]["token_ids"]]
    assert streamed == whole["choices"][0]["token_ids"]


def test_vllms_defaults_may_be_spelt_out_and_other_values_are_refused(serve):
    fronts = serve()
    shape = {"choice": ["a"], "disable_any_whitespace": False}
    usual = {"echo": False, "include_reasoning": True, "watermarking": False}
    assert fronts.chat(**usual, spaces_between_special_tokens=True, structured_outputs=shape)
    assert "watermarking" in fronts.refusal(messages=HELLO, watermarking=True)


def test_past_calls_nested_to_any_depth_are_served_or_refused(serve):
    fronts = serve()
    for depth in range(sys.getrecursionlimit() - 60, sys.getrecursionlimit()):
        arguments = '{"a": ' + "[" * depth + "]" * depth + "}"
        call = {"function": {"name": "f", "arguments": arguments}}
        body = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
        assert fronts.http.post("/tokenize", json=body).status_code in (200, 400)


def test_parts_roles_continuing_and_variables(serve, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ mood }}|" + TURNS)
    fronts = serve(chat_template=str(tmp_path / "chat.jinja"))
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": "rules"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": "so", "refusal": None, "annotations": []},
    ]
    fronts.chat(messages, continue_final_message=True, chat_template_kwargs={"mood": "calm"})
    assert prompt_of(fronts) == "calm|system:rules;user:a\nb;assistant:so"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "a", "colour": 1}]}, "colour"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "not both"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": TIME}, "get_time"),
        ({"tools": [WEATHER, WEATHER]}, "get_weather"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools.0"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"modalities": ["audio"]}, "modalities"),
    ],
)
def test_a_bad_chat_is_refused_by_name(tiny, body, named):
    assert named in tiny.refusal(**{"messages": HELLO} | body)


def test_a_missing_or_failing_template_is_explained(serve, tiny_llama, tmp_path):
    raising = serve(chat_template="{{ raise_exception('roles must alternate') }}")
    assert "roles must alternate" in raising.refusal(messages=HELLO)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(f"{tiny_llama}/{name}")
    assert "no chat template" in serve(model=str(tmp_path)).refusal(messages=HELLO)
    with pytest.raises(SetupError, match="chat_template: line 1"):
        serve(chat_template="{% for %}")
    with pytest.raises(SetupError, match="cannot read"):
        serve(chat_template="absent.jinja")


def test_parse_returns_a_pydantic_model(either):
    class Answer(BaseModel):
        colour: Literal["red", "blue"]
        sure: bool

    reply = either.openai.chat.completions.parse(
        model=either.model.name, messages=HELLO, response_format=Answer, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Answer)


def test_default_stop_strings_do_not_block_structured_output(serve, tiny):
    fronts = serve(tiny.backend, generation_defaults={"stop_strings": ["e"]})
    reply = fronts.chat(structured_outputs={"choice": ["yes"]})
    assert reply["choices"][0]["message"]["content"] == "yes"


def test_a_tool_round_trip_with_the_openai_client(either):
    ask = {"model": either.model.name, "tools": [WEATHER], "temperature": 0, "max_tokens": 200}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    create = either.openai.chat.completions.create
    (choice,) = create(messages=messages, tool_choice="required", **ask).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    create(messages=messages, **ask | {"max_tokens": 1})
    assert call.function.arguments in prompt_of(either)
    assert "<tool_response>\nSunny\n</tool_response>" in prompt_of(either)


@pytest.mark.parametrize("template", [HERMES_TEMPLATE, LLAMA_TEMPLATE])
def test_even_a_random_model_makes_valid_required_and_named_calls(serve, tiny, template):
    fronts = serve(tiny.backend, chat_template=template)
    body = {"tools": [WEATHER, TIME], "n": 32, "seed": 0, "max_tokens": 1200, "temperature": 30}
    required = fronts.chat(**body, tool_choice="required")["choices"]
    calls = [c["function"] for choice in required for c in choice["message"]["tool_calls"]]
    assert {choice["finish_reason"] for choice in required} == {"tool_calls"}
    assert len(calls) > len(required)
    assert {call["arguments"] for call in calls} <= {"{}", '{"city": "Paris"}', '{"city": "Oslo"}'}
    for choice in fronts.chat(**body, tool_choice=TIME)["choices"]:
        (call,) = choice["message"]["tool_calls"]
        assert call["function"] == {"name": "get_time", "arguments": "{}"}
    for choice in fronts.chat(**body, tool_choice="required", parallel_tool_calls=False)["choices"]:
        assert len(choice["message"]["tool_calls"]) == 1


def test_tools_and_a_schema_together_allow_either(tiny):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    body = {"n": 12, "seed": 0, "temperature": 9, "parallel_tool_calls": False}
    choices = tiny.chat(**body, tools=[TIME], response_format=shape)["choices"]
    seen = {(choice["finish_reason"], choice["message"]["content"]) for choice in choices}
    assert seen == {("tool_calls", None), ("stop", "7")}


@pytest.mark.parametrize("special", [False, True])
def test_markers_that_are_single_tokens_are_forced_and_read(tmp_path, special):
    save_tiny_model(tmp_path, vocab_size=264)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=special)
    tokenizer.save_pretrained(tmp_path)
    backend = EngineBackend(EngineSettings(model=str(tmp_path), threads=1, num_blocks=64))
    with closing(backend.engine), closing(Fronts(backend, str(tmp_path))) as fronts:
        (choice,) = fronts.chat(tools=[TIME], tool_choice=TIME, return_token_ids=True)["choices"]
    assert (choice["token_ids"][0], choice["token_ids"][-2]) == (259, 260)
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "get_time"


async def test_the_async_client_assembles_streamed_parallel_calls(serve):
    fronts = serve(ScriptedBackend(list(f"Checking.\n{WEATHER_CALL}\n{WEATHER_CALL}")))
    async with (
        openai.AsyncOpenAI(**fronts.openai_settings) as client,
        client.chat.completions.stream(model="", messages=HELLO, tools=[WEATHER]) as stream,
    ):
        (choice,) = (await stream.get_final_completion()).choices
    first, second = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Checking.", "tool_calls")
    assert first.function.arguments == second.function.arguments == '{"city": "Paris"}'
    assert first.id != second.id


def test_a_cut_call_ends_in_length_and_no_tools_means_no_parsing(serve):
    fronts = serve(ScriptedBackend(list(WEATHER_CALL[:-20]), "length"))
    (choice,) = fronts.chat(tools=[WEATHER])["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "P'
    (plain,) = fronts.chat(tools=[WEATHER], tool_choice="none")["choices"]
    assert plain["message"]["content"] == WEATHER_CALL[:-20]


def test_a_template_that_knows_tools_gets_them_as_sent(serve):
    fronts = serve(chat_template=HERMES_TEMPLATE)
    tool = {"function": {"parameters": {}, "name": "f"}, "type": "function"}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    fronts.chat([{"role": "assistant", "content": None, "tool_calls": [call]}], tools=[tool])
    assert prompt_of(fronts).startswith(json.dumps([tool]))
    assert '"arguments": {"a": 1}' in prompt_of(fronts)
    unknown = serve(chat_template=UNREADABLE)
    assert "tool_format" in unknown.refusal(messages=HELLO, tools=[tool])
    assert unknown.chat(tools=[tool], tool_choice="required")


@pytest.mark.parametrize(
    ("effort", "text"), [("none", "<think>\nHm.\n</think>\n\nYes"), ("high", "Hm.</think>Yes")]
)
def test_reasoning_is_split_whoever_opened_it(serve, effort, text):
    fronts = serve(ScriptedBackend(list(text)), chat_template=THINKING)
    message = fronts.chat(reasoning_effort=effort)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes")
    events = fronts.events(messages=HELLO, reasoning_effort=effort)
    deltas = [event["choices"][0]["delta"] for event in events]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == "Hm."
    assert "".join(delta.get("content", "") for delta in deltas) == "Yes"
