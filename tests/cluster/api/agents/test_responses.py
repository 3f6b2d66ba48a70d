import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.cluster.api.openai.responses.free_text import FreeTextReader
from shoal.engine.errors import Unavailable
from tests.cluster.api.agents.scripts import (
    NO_THINKING,
    RESPONSES_TOOL,
    SCHEMA,
    call,
    events_in,
    only_call,
    post,
    prompt_of,
    respond,
    response_events,
    thought,
    without,
)
from tests.cluster.api.fronts import HELLO, WEATHER

PATCH = '*** Begin\n\t"é" \\ 🐟\u2028\n'
EDIT = {"type": "custom", "name": "edit"}
CRM = {"type": "namespace", "name": "crm", "description": "Sales.", "tools": [RESPONSES_TOOL, EDIT]}
WEB = {"type": "web_search", "external_web_access": False}
PARIS = call("get_weather", city="Paris")
VARYING = ("id", "call_id", "created_at")


def output_of(fronts, **body):
    """Checks that the stream's deltas, its items and its last event all equal the whole reply."""
    whole, events = respond(fronts, **body), response_events(fronts, **body)
    assert without(events[-1]["response"], *VARYING) == without(whole, *VARYING)
    assert events[-1]["type"] == f"response.{whole['status']}"
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    for item in (item for item in items if item["type"] != "tool_search_call"):
        text = item["content"][0]["text"] if "content" in item else None
        own = [event for event in events if event.get("item_id") == item["id"]]
        deltas = "".join(event.get("delta", "") for event in own)
        assert deltas == item.get("arguments", item.get("input", text))
    return without(whole["output"], *VARYING, "annotations", "logprobs")


def offered(fronts):
    lines = prompt_of(fronts).partition("</s>")[0].splitlines()[1:]
    return {tool["function"]["name"]: tool["function"] for tool in map(json.loads, lines)}


def test_reasoning_text_and_calls_come_in_order_streamed_or_not(fronts):
    fronts.backend.say(thought("Hm.") + f"Looking.\n{PARIS}\n{call('get_weather', city='Oslo')}")
    reasoning, text, *calls = output_of(fronts, tools=[RESPONSES_TOOL])
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Hm."}]
    assert text["content"] == [{"type": "output_text", "text": "Looking."}]
    assert [json.loads(each["arguments"])["city"] for each in calls] == ["Paris", "Oslo"]
    fronts.backend.say(f"{PARIS}Wait.")
    kinds = [item["type"] for item in output_of(fronts, tools=[RESPONSES_TOOL])]
    assert kinds == ["function_call", "message"]


def test_events_nest_as_the_protocol_says(fronts):
    kinds = [event["type"].removeprefix("response.") for event in response_events(fronts)]
    assert list(dict.fromkeys(kinds)) == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]


def test_a_reply_that_is_cut_is_incomplete(fronts):
    fronts.backend.say(thought("Hm.") + PARIS[:-17], ending="length")
    statuses = [item["status"] for item in output_of(fronts, tools=[RESPONSES_TOOL])]
    assert statuses == ["completed", "incomplete"]
    assert respond(fronts)["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_history_is_the_prompt_that_the_same_chat_is(fronts):
    arguments = '{"city": "Paris"}'
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "id": "m", "phase": "commentary", "content": "So"},
        {"type": "function_call", "call_id": "a", "name": "get_weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
        {"role": "developer", "content": "Be brief"},
    ]
    respond(fronts, items, instructions="Help", tools=[RESPONSES_TOOL | {"defer_loading": True}])
    calls = [{"id": "a", "function": {"name": "get_weather", "arguments": arguments}}]
    chat = [
        {"role": "system", "content": "Help"},
        *HELLO,
        {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
        {"role": "developer", "content": "Be brief"},
    ]
    fronts.chat(chat, tools=[WEATHER])
    assert prompt_of(fronts, 0) == prompt_of(fronts, 1)


@pytest.mark.parametrize("dropped", ["content", "encrypted_content"])
def test_reasoning_returns_by_either_field(fronts, dropped):
    fronts.backend.say(thought("Hm, é.") + "Yes")
    output = respond(fronts, include=["reasoning.encrypted_content"])["output"]
    del output[0][dropped]
    respond(fronts, [*HELLO, *output, *HELLO])
    assert thought("Hm, é.") + "Yes</s>" in prompt_of(fronts)


def test_another_servers_reasoning_gives_way_to_its_summary(fronts):
    summary = [{"type": "summary_text", "text": "In short"}]
    item = {"type": "reasoning", "encrypted_content": "gAAAAB", "summary": summary}
    respond(fronts, [*HELLO, item, {"role": "assistant", "content": "Yes"}, *HELLO])
    assert thought("In short") + "Yes" in prompt_of(fronts)


def test_another_agents_message_is_a_users(fronts):
    payload = {"type": "encrypted_content", "encrypted_content": "Count"}
    content = [{"type": "input_text", "text": "Task: "}, payload]
    respond(fronts, [{"type": "agent_message", "author": "/root", "content": content}])
    assert prompt_of(fronts).startswith("<s>user\nTask: Count</s>")


def test_a_custom_tool_takes_plain_text_both_ways(fronts):
    fronts.backend.say(call("edit", input=PATCH))
    lark = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}
    tools = [EDIT | {"format": lark}]
    (item,) = output_of(fronts, tools=tools)
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "edit", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": "a", "output": "Done"}
    respond(fronts, [*HELLO, item | {"call_id": "a"}, result], tools=tools)
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in prompt_of(fronts)
    assert "start: HUNK+" in prompt_of(fronts).partition("</s>")[0]


def test_a_custom_tools_regex_binds_a_real_model(tiny):
    tool = EDIT | {"format": {"type": "grammar", "syntax": "regex", "definition": "a[0-9]{2}|b"}}
    item = only_call(respond(tiny, tools=[tool], tool_choice=EDIT, seed=1)["output"])
    assert item["input"] in {"b", *(f"a{number:02}" for number in range(100))}


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_free_text_is_exact_however_it_is_cut(text, escapes, size):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=escapes), FreeTextReader()
    pieces = [reader.feed(arguments[i : i + size]) for i in range(0, len(arguments), size)]
    assert "".join(pieces) + reader.finish(is_cut=False) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"n": 1, "input": "a"}', "a"),
        ('{"input": 1}', '{"input": 1}'),
        (r'{"input": "\d \ud83d."}', "\\d \ufffd."),
    ],
)
def test_free_text_survives_a_models_mistakes(arguments, text):
    reader = FreeTextReader()
    assert "".join(map(reader.feed, arguments)) + reader.finish(is_cut=False) == text


def test_namespaces_and_added_tools_are_flattened_and_restored(fronts):
    fronts.backend.say(call("crm__get_weather", city="Oslo") + "\n" + call("crm__edit", input="x"))
    items = [{"type": "additional_tools", "role": "developer", "tools": [CRM]}, *HELLO]
    output = output_of(fronts, input=items, tools=[RESPONSES_TOOL])
    assert [(item["type"], item["namespace"], item["name"]) for item in output] == [
        ("function_call", "crm", "get_weather"),
        ("custom_tool_call", "crm", "edit"),
    ]
    assert list(offered(fronts)) == ["get_weather", "crm__get_weather", "crm__edit"]
    assert offered(fronts)["crm__get_weather"]["description"] == "Sales."
    result = {"type": "function_call_output", "call_id": "a", "output": "Rain"}
    respond(fronts, [*items, output[0] | {"call_id": "a"}, result])
    assert call("crm__get_weather", city="Oslo") in prompt_of(fronts)


def test_a_client_can_search_for_tools(fronts):
    fronts.backend.say(call("tool_search", city="Oslo"))
    tools = [{"type": "tool_search", "execution": "client", "parameters": SCHEMA}]
    (item,) = output_of(fronts, tools=tools)
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"city": "Oslo"})
    found = {"type": "tool_search_output", "call_id": "a", "tools": [CRM]}
    respond(fronts, [*HELLO, item | {"call_id": "a"}, found], tools=tools)
    assert list(offered(fronts)) == ["tool_search", "crm__get_weather", "crm__edit"]
    assert "Tools found: crm__get_weather, crm__edit" in prompt_of(fronts)


def test_a_hosted_tool_is_passed_over_unless_it_must_run(fronts):
    assert respond(fronts, tools=[WEB, RESPONSES_TOOL])["tools"] == [RESPONSES_TOOL]
    assert list(offered(fronts)) == ["get_weather"]
    assert respond(fronts, tools=[WEB], tool_choice="none")["tools"] == []
    for tools, choice in [
        ([WEB], "auto"),
        ([WEB], "required"),
        ([WEB, EDIT], {"type": "web_search"}),
        ([WEB, EDIT], {"type": "allowed_tools", "mode": "required", "tools": [WEB]}),
    ]:
        body = {"input": "Hi", "tools": tools, "tool_choice": choice}
        assert "'web_search'" in post(fronts, "/v1/responses", body, 400).json()["error"]["message"]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "get_weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [RESPONSES_TOOL]},
    ],
)
def test_tool_choice_binds_a_real_model(tiny, choice):
    body = {"tools": [CRM], "tool_choice": choice, "parallel_tool_calls": False}
    item = only_call(respond(tiny, **body)["output"])
    assert (item["namespace"], item["name"]) == ("crm", "get_weather")
    assert json.loads(item["arguments"])["city"] in ("Paris", "Oslo")


def test_settings_reach_the_request(fronts):
    shape = {"type": "json_schema", "name": "a", "schema": SCHEMA, "strict": False}
    respond(fronts, max_output_tokens=700, temperature=0.5, seed=3, reasoning={"effort": "none"})
    options = fronts.backend.submitted[-1].options
    assert (options.max_new_tokens, options.temperature, options.seed) == (700, 0.5, 3)
    assert prompt_of(fronts).endswith(NO_THINKING)
    assert respond(fronts, text={"format": shape})["text"] == {"format": shape}


def test_options_may_have_the_names_that_a_chat_gives_them(fronts):
    shape = {"choice": ["a", "b"]}
    respond(fronts, max_tokens=700, min_tokens=1, n=1, structured_outputs=shape)
    options = fronts.backend.submitted[-1].options
    assert (options.max_new_tokens, options.min_new_tokens) == (700, 1)
    assert list(options.structured_output.choice) == ["a", "b"]
    respond(fronts, bad_words=["no"])
    assert fronts.backend.submitted[-1].options.bad_words_ids


def test_only_a_format_that_is_not_strict_may_hold_what_no_grammar_can(tiny):
    shape = {"type": "json_schema", "name": "a", "schema": {"type": "array", "uniqueItems": True}}
    body = {"input": "Hi", "max_output_tokens": 4, "text": {"format": shape}}
    assert respond(tiny, **body)["output"][0]["content"][0]["text"].lstrip().startswith("[")
    shape["strict"] = True
    assert "uniqueItems" in post(tiny, "/v1/responses", body, 400).text


def test_a_format_binds_a_real_model_that_has_no_effort_to_set(tiny):
    shape = {"type": "json_schema", "name": "a", "schema": SCHEMA | {"additionalProperties": False}}
    (item,) = respond(tiny, text={"format": shape}, reasoning={"effort": "high"}, seed=1)["output"]
    assert json.loads(item["content"][0]["text"])["city"] in ("Paris", "Oslo")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: not supported"),
        ({"conversation": "conv_1"}, "conversation: not supported"),
        ({"background": True}, "background: not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include: not supported"),
        ({"n": 2}, "num_return_sequences: not supported"),
        ({"input": 5}, "input: Input should be a string or a list"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "given twice"),
        ({"num_return_sequences": 2}, "num_return_sequences: not supported"),
        ({"penalty_alpha": 0.5}, "penalty_alpha is not supported"),
        ({"temperature": "1"}, "temperature: Input should be a number"),
        ({"max_output_tokens": 1, "max_new_tokens": 2}, "given twice"),
        ({"input": []}, "input: give at least one"),
        ({"input": [{"id": "msg_1"}]}, "input.0: the type 'item_reference'"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        ({"tools": [WEATHER]}, "needs a name"),
        ({"tools": [EDIT, {"type": "file_search", "vector_store_ids": ["a"]}]}, "'file_search'"),
        (
            {"tools": [EDIT], "tool_choice": {"type": "allowed_tools", "tools": [RESPONSES_TOOL]}},
            "'get_weather' is not one",
        ),
        ({"tools": [EDIT, EDIT]}, "two are named 'edit'"),
        ({"tools": [EDIT], "tool_choice": {"type": "function", "name": "f"}}, "'f' is not one"),
        ({"tool_choice": "always"}, "tool_choice: Input should be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fronts, body, words):
    error = post(fronts, "/v1/responses", {"input": "Hi", "stream": True} | body, 400).json()
    assert words in error["error"]["message"]
    assert not fronts.backend.submitted


def test_a_long_prompt_is_refused_as_each_client_expects(tiny):
    body = {"input": "a" * 3000, "stream": True}
    error = post(tiny, "/v1/responses", body, 400).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    reply = post(tiny, "/v1/responses", body, headers={"originator": "codex_cli_rs"})
    (event,) = events_in(reply.text)
    assert (event["type"], event["response"]["error"]) == ("response.failed", error)


def test_a_failure_in_mid_stream_is_told(fronts):
    fronts.backend.say("Hello", ending=Unavailable("it broke"))
    *_, error, failed = response_events(fronts)
    assert (error["type"], error["message"]) == ("error", "it broke")
    assert failed["response"]["error"] == {"code": "server_error", "message": "it broke"}
    with pytest.raises(openai.APIError, match="it broke"):
        list(fronts.openai.responses.create(input="Hi", stream=True))
