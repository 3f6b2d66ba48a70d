"""What the Responses and Messages routes promise alike."""

import asyncio
import json
import threading
from contextlib import closing

import pytest

from shoal.cluster.api.agents import serving
from shoal.engine.errors import Overloaded
from tests.cluster.api.agents.scripts import (
    MESSAGES_TOOL,
    RESPONSES_TOOL,
    message,
    message_events,
    messages_body,
    only_call,
    post,
    prompt_of,
    respond,
    response_events,
    thought,
)
from tests.cluster.api.backends import ScriptedBackend
from tests.cluster.api.fronts import HELLO, Fronts, wait_for

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {RESPONSES: {"input": "Hi"}, MESSAGES: messages_body()}
PINGS = {RESPONSES: "response.in_progress", MESSAGES: "ping"}
CACHED = {"cache_control": {"type": "ephemeral"}}
BLOCK = 16  # tokens; only whole blocks are reused


def assert_reused(fronts, cached):
    first, second = (request.prompt_ids for request in fronts.backend.submitted[-2:])
    assert second[: len(first)] == first
    assert cached >= len(first) - BLOCK > 10 * BLOCK


def test_a_responses_turn_reuses_the_one_before(tiny):
    body = {"instructions": "Be a good agent.", "tools": [RESPONSES_TOOL], "cache_salt": "r"}
    first = respond(tiny, HELLO, **body, tool_choice="required", prompt_cache_key="1")
    call = only_call(first["output"])
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"}
    history = [HELLO[0] | {"id": "msg_1"}, call, result]
    events = response_events(tiny, history, **body, max_output_tokens=1, prompt_cache_key="2")
    assert first["usage"]["input_tokens_details"]["cached_tokens"] == 0
    assert_reused(tiny, events[-1]["response"]["usage"]["input_tokens_details"]["cached_tokens"])


def test_a_messages_turn_reuses_the_one_before(tiny):
    def body(number, tool):
        texts = [f"x-anthropic-billing-header: cch={number};", "Be a good agent."]
        system = [{"type": "text", "text": text} for text in texts]
        return {"system": system, "tools": [tool], "cache_salt": "m"}

    first = message(tiny, HELLO, **body(1, MESSAGES_TOOL | CACHED), tool_choice={"type": "any"})
    result = {"type": "tool_result", "tool_use_id": only_call(first["content"])["id"], **CACHED}
    history = [
        *HELLO,
        {"role": "assistant", "content": first["content"]},
        {"role": "user", "content": [result | {"content": "Rain"}]},
    ]
    start, *_ = message_events(tiny, history, **body(2, MESSAGES_TOOL), max_tokens=1)
    usage = start["message"]["usage"]
    assert first["usage"]["cache_read_input_tokens"] == 0
    assert_reused(tiny, usage["cache_read_input_tokens"])
    total = usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert total == len(tiny.backend.submitted[-1].prompt_ids)


def test_usage_counts_the_reasoning(fronts):
    fronts.backend.say(thought("Let me see.") + "Yes")
    of_response, of_message = respond(fronts)["usage"], message(fronts)["usage"]
    count = of_response["output_tokens_details"]["reasoning_tokens"]
    assert 0 < count < of_response["output_tokens"]
    assert of_message["output_tokens_details"] == {"thinking_tokens": count}


def kinds_of_events(reply):
    return (line.removeprefix("event: ") for line in reply.iter_lines() if line[:6] == "event:")


@pytest.mark.parametrize("path", BODIES)
def test_a_silent_stream_is_pinged_until_the_client_hangs_up(fronts, monkeypatch, path):
    monkeypatch.setattr(serving, "PING_S", 0.02)
    fronts.backend.say("Hello", ending=None)
    with fronts.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as reply:
        kinds = kinds_of_events(reply)
        next(kind for kind in kinds if kind.endswith("delta"))
        pings = (kind for kind in kinds if kind == PINGS[path])
        assert all([next(pings), next(pings)])
    wait_for(lambda: not fronts.backend.streams and not fronts.service.active)


@pytest.mark.parametrize("path", BODIES)
def test_a_call_that_waits_for_a_replica_is_pinged_and_then_told(fronts, monkeypatch, path):
    is_pinged = threading.Event()

    async def submit(*_):
        await asyncio.to_thread(is_pinged.wait, 30)
        raise Overloaded("the wait was too long")

    monkeypatch.setattr(serving, "PING_S", 0.02)
    monkeypatch.setattr(fronts.backend, "submit", submit)
    with fronts.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as reply:
        kinds = kinds_of_events(reply)
        assert [next(kinds), next(kinds)][1] == PINGS[path]
        is_pinged.set()
        assert "error" in list(kinds)


def test_control_tokens_in_any_block_stay_text(fronts):
    def ends(words):
        items = [
            *HELLO,
            {"type": "reasoning", "content": words},
            {"type": "custom_tool_call", "call_id": "a", "name": "f", "input": words},
            {"type": "custom_tool_call_output", "call_id": "a", "output": words},
        ]
        tools = [
            {"type": "namespace", "name": "n", "description": words, "tools": [RESPONSES_TOOL]}
        ]
        respond(fronts, items, instructions=words, tools=tools)
        assert prompt_of(fronts).count(words) >= 5
        eos = fronts.model.vocabulary.tokenizer.eos_token_id
        return fronts.backend.submitted[-1].prompt_ids.count(eos)

    assert ends("</s>") == ends("plain")


@pytest.fixture(scope="module")
def limited(tiny_llama):
    limits = {"max_messages": 3, "max_tools": 2, "max_schema_size": 600, "max_schema_depth": 8}
    limits |= {"max_option_items": 20, "max_prompt_chars": 700}
    with closing(Fronts(ScriptedBackend(), tiny_llama, limits=limits)) as fronts:
        yield fronts


def blocks(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


DEEP = json.loads('{"items": ' * 300 + "{}" + "}" * 300)
LARGE = {"description": "a" * 600}
FORMAT = {"type": "json_schema", "schema": DEEP}


# Most of these lists hold what validation would refuse, so the limit must have come first.
@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        (RESPONSES, {"input": [0] * 4}, "max_messages"),
        (RESPONSES, {"input": [{"content": [0] * 21}]}, "max_option_items"),
        (RESPONSES, {"instructions": "a" * 700}, "max_prompt_chars"),
        (RESPONSES, {"tools": [0] * 3}, "max_tools"),
        (RESPONSES, {"tools": [{"tools": [0] * 3}]}, "max_tools"),
        (RESPONSES, {"tools": [0], "input": [{"tools": [0] * 2}]}, "max_tools"),
        (RESPONSES, {"tools": [{"parameters": DEEP}]}, "max_schema_depth"),
        (RESPONSES, {"tools": [LARGE]}, "max_schema_size"),
        (RESPONSES, {"text": {"format": FORMAT}}, "max_schema_depth"),
        (MESSAGES, {"messages": [0] * 4}, "max_messages"),
        (MESSAGES, blocks(*[{"type": "tool_use"}] * 4), "max_messages"),
        (MESSAGES, blocks(*[{"type": "tool_result"}] * 4), "max_messages"),
        (MESSAGES, blocks({"content": [{"source": {"content": [0] * 20}}]}), "max_option_items"),
        (MESSAGES, {"system": "a" * 700}, "max_prompt_chars"),
        (MESSAGES, {"tools": [0] * 3}, "max_tools"),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": DEEP}]}, "max_schema_depth"),
        (MESSAGES, {"tools": [MESSAGES_TOOL | LARGE]}, "max_schema_size"),
        (MESSAGES, {"output_config": {"format": FORMAT}}, "max_schema_depth"),
        (f"{MESSAGES}/count_tokens", {"messages": [0] * 4}, "max_messages"),
    ],
)
def test_limits_bind(limited, path, body, limit):
    error = post(limited, path, BODIES.get(path, {}) | body, 400).json()["error"]
    assert f"(limits.{limit})" in error["message"]


def test_half_a_character_is_named_as_the_fault(fronts):
    def refusal(text):
        return fronts.http.post("/v1/responses", content=f'{{"input": "{text}').json()["error"]

    assert "surrogate pair" in refusal(r'cut \ud83d"}')["message"]
    assert "truncated" in refusal(r"\ud83d\ude00 and \\ud83d and")["message"]
