"""Options follow the reply's phase, in a real engine, on every front."""

import json
from contextlib import closing

import jsonschema
import pytest

from shoal.cluster.client import Client
from shoal.cluster.client.requests import generate_request
from shoal.cluster.client.transcript import Transcript
from shoal.engine.errors import InvalidRequest
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from tests.cluster.api.backends import EngineBackend
from tests.cluster.api.fronts import HELLO, Fronts
from tests.engine.chat import templates
from tests.engine.chat.chat_models import tokenizer_for, tool
from tests.models import CHAT_TEMPLATE, save_tiny_model

SETTINGS = {
    "threads": 1,
    "num_blocks": 512,
    "logits_processors": {"say": "tests.cluster.plugins:say"},
}
MUSING = CHAT_TEMPLATE.replace("m.content", "m.content.split('</muse>')[-1]")
CITY = {"city": {"enum": ["Paris", "Oslo"]}}
STRICT, LOOSE = [tool("look", CITY, strict=True)], [tool("look", {"city": {"type": "string"}})]
NUMBER = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
NUMBER |= {"additionalProperties": False}


def call(city):
    argument = f"<parameter=city>\n{city}\n</parameter>"
    return f"<tool_call>\n<function=look>\n{argument}\n</function>\n</tool_call>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its prompts end in an open <think>."""
    folder = tmp_path_factory.mktemp("thinker")
    save_tiny_model(folder, vocab_size=272)
    tokenizer_for(templates.XML)[0].save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def fronts(folder):
    backend = EngineBackend(EngineSettings(model=folder, **SETTINGS))
    with closing(backend.engine), closing(Fronts(backend, folder)) as fronts:
        yield fronts


@pytest.fixture(scope="module")
def wanting(fronts):
    """Options under which the model writes this text, as far as it is allowed to."""

    def options(text):
        ids = fronts.model.vocabulary.encode(text + "</s>", add_special_tokens=False)
        return {"logits_processors": [{"name": "say", "args": {"token_ids": ids}}]}

    return options


def parts(choice):
    message = choice["message"]
    calls = [json.loads(c["function"]["arguments"]) for c in message.get("tool_calls") or ()]
    return message.get("reasoning"), message["content"], calls, choice["finish_reason"]


def test_the_status_names_the_formats(fronts):
    status = fronts.http.get("/status").json()
    assert status["tool_format"].startswith("learnt from the chat template: <tool_call> <function=")
    assert status["reasoning_format"].endswith("<think>...</think>")


def test_stops_apply_to_the_answer_alone(fronts, wanting):
    def ask(text, **more):
        return parts(fronts.chat(stop=["STOP"], tools=LOOSE, **wanting(text), **more)["choices"][0])

    assert ask("a STOP b</think>c STOP d") == ("a STOP b", "c ", [], "stop")
    called = ("a", "c ST", [{"city": "STOP"}], "tool_calls")
    assert ask(f"a</think>c ST{call('STOP')}") == called
    assert ask("a</think>\n\nb STOP c", guided_choice=["b STOP c"]) == ("a", "b STOP c", [], "stop")
    assert fronts.complete(prompt="a", stop="b", guided_regex="abc")["choices"][0]["text"] == "abc"


@pytest.mark.parametrize("search", [{"n": 3}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_a_random_model_thinks_within_its_budget_and_then_is_held_to_the_schema(fronts, search):
    body = {"thinking_token_budget": 9, "seed": 1, "max_tokens": 150} | search
    letters = {"logit_bias": dict.fromkeys(range(67, 93), 30)}
    reply = fronts.chat(guided_json=NUMBER, **body | letters)
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 9 * len(
        reply["choices"]
    )
    for reasoning, text, _, ending in map(parts, reply["choices"]):
        assert (len(reasoning), ending) == (9, "stop")
        jsonschema.validate(json.loads(text), NUMBER)
    forced = {"tools": STRICT, "tool_choice": "required", "parallel_tool_calls": False}
    for reasoning, text, calls, ending in map(
        parts, fronts.chat(**forced, **body | letters)["choices"]
    ):
        assert (len(reasoning), text, ending) == (9, None, "tool_calls")
        assert calls in ([{"city": "Paris"}], [{"city": "Oslo"}])


def test_a_budget_never_cuts_a_character_and_none_leaves_no_reasoning(fronts, wanting):
    reply = fronts.chat(thinking_token_budget=2, max_tokens=30, **wanting("a🙂bcdefg"))
    assert parts(reply["choices"][0])[0] == "a🙂"
    reply = fronts.chat(thinking_token_budget=0, **wanting("abc"))
    assert parts(reply["choices"][0])[:2] == (None, "bc")
    assert "needs messages" in fronts.refusal(prompt="a", thinking_token_budget=1)


def test_a_budget_finishes_a_closer_that_the_model_has_begun(serve, fronts):
    plain = serve(fronts.backend, model=fronts.model.source, chat_template=MUSING)
    ids = fronts.model.vocabulary.encode("<muse>ab</mxxxxxx", add_special_tokens=False)
    say = [{"name": "say", "args": {"token_ids": ids}}]
    reply = plain.chat(thinking_token_budget=5, max_tokens=17, logits_processors=say)
    assert parts(reply["choices"][0])[:2] == ("ab", "xx")


def test_under_auto_a_strict_tool_is_enforced_and_text_stays_free(fronts, wanting):
    def ask(text, tools):
        body = {"tools": tools, "temperature": 0, "parallel_tool_calls": False}
        return parts(fronts.chat(**body, **wanting(text))["choices"][0])

    assert ask("a</think>\n\nAny {text}.", STRICT) == ("a", "Any {text}.", [], "stop")
    wrong = f"a</think>\n\nSo.\n{call('Orly')}"
    assert ask(wrong, LOOSE) == ("a", "So.", [{"city": "Orly"}], "tool_calls")
    assert ask(wrong, STRICT) == ("a", "So.", [{"city": "Oslo"}], "tool_calls")
    assert ask(wrong + call("Rome"), LOOSE)[2:] == ([{"city": "Orly"}], "tool_calls")


@pytest.mark.parametrize("is_scripted", [True, False])
def test_a_reply_resumes_from_anywhere(fronts, wanting, is_scripted):
    more = {"thinking_token_budget": 6, "tool_choice": "required", "parallel_tool_calls": False}
    if is_scripted:
        more = wanting(f"é ST\n</think>\n\nSo ST\n{call('Oslo')}") | {"stop": "STOP"}
    arguments = {"messages": HELLO, "tools": STRICT, "seed": 1, "temperature": 1} | more
    request = generate_request(None, arguments)
    replies = list(fronts.stub.GenerateStream(request))

    def whole(count):
        transcript = Transcript(request)
        for reply in replies[:count]:
            transcript.add(reply)
        for reply in (
            [] if transcript.complete else fronts.stub.GenerateStream(transcript.next_request(None))
        ):
            transcript.add(reply)
        reply = transcript.whole()
        (choice,), usage = reply.choices, reply.usage
        calls = [(each.name, each.arguments) for each in choice.tool_calls]
        return choice.reasoning, choice.text, calls, choice.finish_reason, usage.reasoning_tokens

    expected = whole(len(replies))
    assert expected[0]
    assert expected[2]
    for count in range(1, len(replies), 3):
        assert whole(count) == expected, count


def test_grpc_switches_thinking_off(fronts, wanting):
    with Client(fronts.address) as client:
        (choice,) = client.generate(
            messages=HELLO, reasoning_effort="none", **wanting("ab")
        ).choices
    assert (choice.reasoning, choice.text) == ("", "ab")


def test_the_same_in_process(folder, wanting):
    def look(city: str):
        """Look at a city.

        Args:
            city: Its name.
        """

    with LLM(folder, **SETTINGS, chat_template_kwargs={"enable_thinking": False}) as llm:
        script = wanting(f"Hm.</think>So.{call('  Oslo')}")
        thinks = {"messages": HELLO, "reasoning_effort": "high", **script}
        forced = {"messages": HELLO, "tools": STRICT, "tool_choice": STRICT[0]}
        first, second = llm.generate_batch([thinks, forced], tools=[look], progress_bar=False)
        assert (first.reasoning, first.reasoning_tokens, first.text) == ("Hm.", 3, "So.")
        assert first.tool_calls[0]["function"] == {
            "name": "look",
            "arguments": '{"city": "  Oslo"}',
        }
        assert (second.reasoning, second.finish_reason) == ("", "tool_calls")
        result = {"role": "tool", "tool_call_id": first.tool_calls[0]["id"], "content": "Cold."}
        turn = llm.submit([*HELLO, first.message, result], tools=[look], max_new_tokens=1).result()
        assert call("  Oslo") in llm.tokenizer.decode(turn.prompt_ids)
        with pytest.raises(InvalidRequest, match="tools: it needs messages"):
            llm.submit("a", tools=[look])
