"""A model that reasons and calls tools as scripted, and readers of both dialects' replies."""

import json

import anthropic
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.cluster.api.backends import ScriptedBackend
from tests.cluster.api.fronts import WEATHER

TEMPLATE = """\
{%- if tools %}{{ '<s>tools\\n' }}
  {%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{{ '</s>' }}
{%- endif %}
{%- for m in messages %}{{ '<s>' + m.role + '\\n' }}
  {%- if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}
  {%- endif %}{{ m.content }}
  {%- for call in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
  {%- endfor %}{{ '</s>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<s>assistant\\n' }}
  {%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{%- endif %}"""
NO_THINKING = "<think>\n\n</think>\n\n"
SCHEMA = WEATHER["function"]["parameters"]
RESPONSES_TOOL = {"type": "function", **WEATHER["function"]}
MESSAGES_TOOL = {"name": "get_weather", "input_schema": SCHEMA}

_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Turns(ScriptedBackend):
    """Says each of its turns once, and then repeats the last. Agents' prompts fit its context."""

    max_model_len = 2**17

    def say(self, *turns, ending="stop"):
        self.submitted.clear()
        self._turns, self.ending, self.refusal = turns, ending, None

    @property
    def pieces(self):
        return list(self._turns[min(len(self.submitted), len(self._turns)) - 1])

    @pieces.setter
    def pieces(self, pieces):
        self._turns = ["".join(pieces)]


def prompt_of(fronts, number=-1):
    return fronts.model.vocabulary.decode(fronts.backend.submitted[number].prompt_ids)


def post(fronts, path, body, status=200, **request):
    reply = fronts.http.post(path, json=body, **request)
    assert reply.status_code == status, reply.text
    return reply


def events_in(text):
    *frames, rest = text.split("\n\n")
    assert not rest
    events = []
    for frame in frames:
        name, data = frame.splitlines()
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def respond(fronts, input="Hi", **body):
    response = post(fronts, "/v1/responses", {"input": input, **body}).json()
    Response.model_validate(response, strict=True)
    return response


def response_events(fronts, input="Hi", **body):
    events = events_in(post(fronts, "/v1/responses", {"input": input, "stream": True, **body}).text)
    for event in events:
        _RESPONSE_EVENT.validate_python(event, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def messages_body(messages="Hi", **body):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return {"max_tokens": 1000, "messages": messages, **body}


def message(fronts, messages="Hi", **body):
    reply = post(fronts, "/v1/messages", messages_body(messages, **body)).json()
    anthropic.types.Message.model_validate(reply, strict=True)
    return reply


def message_events(fronts, messages="Hi", **body):
    body = messages_body(messages, stream=True, **body)
    events = events_in(post(fronts, "/v1/messages?beta=true", body).text)
    for event in events:
        if event["type"] not in ("ping", "error"):
            _MESSAGE_EVENT.validate_python(event, strict=True)
    return events


def anthropic_client(fronts, api_key="none"):
    return anthropic.Anthropic(
        base_url=fronts.url,
        api_key=api_key,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )


def only_call(blocks):
    """A random model may write whitespace around it."""
    (found,) = [block for block in blocks if block["type"] not in ("text", "message")]
    return found


def without(value, *names):
    """With no such keys at any depth, and no nulls."""
    if isinstance(value, list):
        return [without(each, *names) for each in value]
    if isinstance(value, dict):
        return {k: without(v, *names) for k, v in value.items() if k not in names and v is not None}
    return value
