import json

import anthropic
import pytest

from shoal.engine.errors import Overloaded, Unavailable
from tests.cluster.api.agents.scripts import (
    MESSAGES_TOOL,
    NO_THINKING,
    SCHEMA,
    anthropic_client,
    call,
    message,
    message_events,
    messages_body,
    only_call,
    post,
    prompt_of,
    thought,
    without,
)
from tests.cluster.api.fronts import HELLO, WEATHER

PARIS = call("get_weather", city="Paris")
WEB = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
USE = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Paris"}}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
IMAGE = {"type": "image", "source": {"type": "url", "url": "fish.png"}}


def text(words, **notes):
    return {"type": "text", "text": words, **notes}


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def both_ways(fronts, messages="Hi", **extra):
    """The whole reply, once the SDK has built the same one from the stream."""
    whole = message(fronts, messages, **extra)
    assert message_events(fronts, messages, **extra)[-1] == {"type": "message_stop"}
    body = messages_body(messages, model=fronts.model.name)
    with anthropic_client(fronts) as client, client.messages.stream(**body, extra_body=extra) as s:
        streamed = s.get_final_message().to_dict()
    varying = ("id", "input_tokens", "cache_read_input_tokens")  # the first reply fills the cache
    assert without(streamed, *varying) == without(whole, *varying)
    return whole


def test_thinking_text_and_calls_come_in_order_streamed_or_not(fronts):
    fronts.backend.say(thought("Hm.") + f"Looking.\n{PARIS}\n{PARIS}Wait.")
    reply = both_ways(fronts, tools=[MESSAGES_TOOL], thinking={"type": "adaptive"})
    assert without(reply["content"], "id", "signature") == [
        {"type": "thinking", "thinking": "Hm."},
        text("Looking."),
        without(USE, "id"),
        without(USE, "id"),
        text("Wait."),
    ]
    assert reply["content"][0]["signature"]
    assert reply["stop_reason"] == "tool_use"


def test_events_nest_as_the_protocol_says(fronts):
    assert list(dict.fromkeys(event["type"] for event in message_events(fronts))) == [
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]


def test_a_cut_call_keeps_its_whole_values(fronts):
    fronts.backend.say(call("get_weather", city="Paris", day="Monday")[:-18], ending="length")
    reply = both_ways(fronts, tools=[MESSAGES_TOOL])
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", {"city": "Paris"})


def test_each_way_to_end_has_its_stop_reason(tiny):
    only_a = {"logit_bias": {tiny.model.vocabulary.encode("a", add_special_tokens=False)[0]: 100}}
    cut = both_ways(tiny, max_tokens=3, **only_a)
    assert (cut["stop_reason"], cut["content"]) == ("max_tokens", [text("aaa")])
    assert cut["usage"]["output_tokens"] == 3
    stopped = both_ways(tiny, stop_sequences=["b", "aa"], **only_a)
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "aa")
    assert message(tiny, "a" * 2020, **only_a)["stop_reason"] == "model_context_window_exceeded"
    shape = {"type": "json_schema", "schema": SCHEMA | {"additionalProperties": False}}
    ended = message(tiny, output_config={"format": shape, "effort": "high"}, seed=1)
    assert ended["stop_reason"] == "end_turn"
    assert json.loads(ended["content"][0]["text"])["city"] in ("Paris", "Oslo")


def test_a_history_is_the_prompt_that_the_same_chat_is(fronts):
    cached = {"cache_control": {"type": "ephemeral"}}
    history = [
        *HELLO,
        turn(
            "assistant",
            {"type": "redacted_thinking", "data": "EqQB"},
            {"type": "thinking", "thinking": "Hm", "signature": "EqQB"},
            text("So"),
            USE,
        ),
        turn("user", text("Hurry", **cached), RESULT | {"content": [text("No")], "is_error": True}),
        turn("system", text("Be brief")),
    ]
    system = [text("x-anthropic-billing-header: cch=1;"), text("Help", **cached)]
    message(fronts, history, system=system, tools=[MESSAGES_TOOL | cached])
    calls = [{"id": "a", "function": {"name": "get_weather", "arguments": USE["input"]}}]
    chat = [
        {"role": "system", "content": "Help"},
        *HELLO,
        {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Error: No"},
        {"role": "user", "content": "Hurry"},
        {"role": "system", "content": "Be brief"},
    ]
    fronts.chat(chat, tools=[WEATHER])
    assert prompt_of(fronts, 0) == prompt_of(fronts, 1)


def test_text_documents_are_read_and_a_cleared_reminder_is_not(fronts):
    document = {"type": "document", "title": "Log", "source": {"type": "text", "data": "Rain"}}
    found = {"type": "search_result", "title": "Sky", "source": "wiki", "content": [text("Blue")]}
    old, new = (turn("system", text(t), clear_at="next_user_message") for t in ("Old", "New"))
    message(
        fronts, [*HELLO, old, turn("assistant", text("So")), turn("user", document, found), new]
    )
    assert "Log\nRain\nSky\nwiki\nBlue" in prompt_of(fronts)
    assert ("Old" in prompt_of(fronts), "New" in prompt_of(fronts)) == (False, True)


def test_omitted_thinking_returns_in_its_signature(fronts):
    fronts.backend.say(thought("Hm, é.") + "Yes")
    content = both_ways(fronts, thinking={"type": "adaptive", "display": "omitted"})["content"]
    assert content[0]["thinking"] == ""
    message(fronts, [*HELLO, turn("assistant", *content), *HELLO])
    assert thought("Hm, é.") + "Yes</s>" in prompt_of(fronts)


def test_thinking_is_switched_and_budgeted(fronts):
    message(fronts, thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert prompt_of(fronts).endswith(NO_THINKING)
    message(fronts, thinking={"type": "enabled", "budget_tokens": 99}, top_k=4)
    assert not prompt_of(fronts).endswith(NO_THINKING)
    options = fronts.backend.submitted[-1].options
    assert (options.thinking_token_budget, options.top_k) == (99, 4)


def test_a_model_that_cannot_think_passes_over_a_budget(tiny):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    reply = message(tiny, max_tokens=2, thinking=thinking, ignore_eos=True)
    assert reply["usage"]["output_tokens_details"] == {"thinking_tokens": 0}


def test_a_last_assistant_message_is_continued(fronts):
    assert message(fronts, [*HELLO, turn("assistant", text("Say: "))])["content"] == [text("Hello")]
    assert prompt_of(fronts).endswith("<s>assistant\nSay: ")
    message(fronts, [*HELLO, {"role": "assistant", "content": ""}])
    assert prompt_of(fronts).endswith("Hello</s><s>assistant\n")


@pytest.mark.parametrize("choice", [{"type": "tool", "name": "get_weather"}, {"type": "any"}])
def test_tool_choice_binds_a_real_model(tiny, choice):
    choice = choice | {"disable_parallel_tool_use": True}
    block = only_call(message(tiny, tools=[WEB, MESSAGES_TOOL], tool_choice=choice)["content"])
    assert block["input"]["city"] in ("Paris", "Oslo")


def test_the_history_can_add_and_remove_tools(fronts):
    clock = {"type": "tool_definition", "definition": {"name": "clock", "input_schema": {}}}
    changes = [
        {"type": "tool_addition", "tool": clock},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_weather"}},
    ]
    message(fronts, [*HELLO, turn("system", *changes)], tools=[MESSAGES_TOOL, WEB])
    (tool,) = prompt_of(fronts).partition("</s>")[0].splitlines()[1:]
    assert json.loads(tool)["function"]["name"] == "clock"
    assert "get_weather is no longer available" in prompt_of(fronts)


def test_count_tokens_counts_the_prompt_and_runs_nothing(fronts):
    body = {"model": "shoal/model", "messages": HELLO, "system": "Help", "tools": [MESSAGES_TOOL]}
    with anthropic_client(fronts) as client:
        count = client.beta.messages.count_tokens(**body).input_tokens
    assert not fronts.backend.submitted
    message(fronts, **body)
    assert count == len(fronts.backend.submitted[0].prompt_ids)


def test_each_sdk_lists_the_models_in_its_own_shape(fronts):
    with anthropic_client(fronts) as client:
        (listed,) = client.models.list()
        assert client.models.retrieve("shoal/model") == listed
        with pytest.raises(anthropic.NotFoundError) as caught:
            client.models.retrieve("other")
    assert anthropic.types.ModelInfo.model_validate(listed.to_dict()).id == "shoal/model"
    assert (caught.value.body["type"], bool(caught.value.request_id)) == ("error", True)
    assert fronts.openai.models.list().data[0].object == "model"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": [turn("user", IMAGE)]}, "an image's URL starts with data:"),
        ({"messages": [turn("user", RESULT | {"content": [{"type": "audio"}]})]}, "type 'audio'"),
        ({"messages": [turn("user", IMAGE | {"type": "document"})]}, "source: the type 'url'"),
        ({"messages": [turn("user", USE)]}, "only the assistant may send a tool_use"),
        ({"messages": [turn("user")]}, "needs content"),
        ({"messages": [turn("tool", text("a"))]}, "messages.0.role"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [WEB]}, "'web_search_20250305'"),
        ({"tools": [WEB], "tool_choice": {"type": "any"}}, "'web_search_20250305'"),
        (
            {"tools": [WEB, MESSAGES_TOOL], "tool_choice": {"type": "tool", "name": "web_search"}},
            "'web_search_20250305'",
        ),
        ({"tools": [MESSAGES_TOOL], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers: not supported"),
        ({"thread": {"type": "create"}}, "thread: not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fronts, body, words):
    reply = post(fronts, "/v1/messages", messages_body(stream=True) | body, 400).json()
    error = anthropic.types.ErrorResponse.model_validate(reply).error
    assert error.type == "invalid_request_error"
    assert words in error.message


@pytest.mark.parametrize("size", [3000, 50_000])
def test_a_long_prompt_is_refused_in_the_words_that_clients_read(tiny, size):
    error = post(tiny, "/v1/messages", messages_body("a" * size), 400).json()["error"]
    words, _, count = error["message"].partition(" tokens > ")[0].rpartition(" ")
    assert (words, int(count) > 2048) == ("prompt is too long:", True)
    assert error["message"].endswith(" tokens > 2048 maximum")


def test_every_error_has_anthropics_shape(serve):
    fronts = serve(api_key="secret", limits={"max_body_size": 500})
    key = {"x-api-key": "secret"}

    def kind(status, method="POST", path="/v1/messages", headers=key, **body):
        reply = fronts.http.request(method, path, json=messages_body(**body), headers=headers)
        assert (reply.status_code, reply.json()["type"]) == (status, "error")
        assert reply.json()["error"].keys() == {"type", "message"}
        return reply.json()["error"]["type"]

    assert kind(401, headers={}) == "authentication_error"
    assert kind(404, model="other") == "not_found_error"
    assert kind(404, path="/v1/messages/batches") == "not_found_error"
    assert kind(404, path="/v1/files", headers=key | {"anthropic-version": "1"})
    assert kind(405, "GET") == "invalid_request_error"
    assert kind(413, system="a" * 500) == "request_too_large"
    fronts.backend.refusal = Overloaded("the queue is full")
    assert kind(429, stream=True) == "rate_limit_error"
    fronts.backend.refusal = RuntimeError("a fault")
    assert kind(500) == "api_error"
    fronts.backend.refusal = None
    with anthropic_client(fronts, "secret") as client:
        reply = client.messages.create(**messages_body(model=fronts.model.name))
    assert reply.content[0].text == "Hello there"


def test_a_failure_in_mid_stream_is_told(fronts):
    fronts.backend.say("Hello", ending=Unavailable("it broke"))
    error = {"type": "overloaded_error", "message": "it broke"}
    assert message_events(fronts)[-1] == {"type": "error", "error": error}
    with anthropic_client(fronts) as client, pytest.raises(anthropic.APIError, match="it broke"):
        list(client.messages.create(**messages_body(model="shoal/model", stream=True)))
