import pytest

from shoal.cluster.api.ignored import MAX_NAMES
from shoal.protos import generation_pb2 as pb
from tests.cluster.api.agents.scripts import message, post, respond
from tests.cluster.api.fronts import HELLO, WEATHER, rpc_error

NOTES = {"id": "1", "cache_control": {"type": "ephemeral"}, "timestamp": 5}


def test_the_agents_routes_ignore_them_at_any_depth_and_log_each_once(serve, caplog):
    fronts, odd = serve(), "a\nb\x1b" + "c" * 999
    for _ in range(2):
        respond(fronts, [HELLO[0] | {"inner": 1}], outer=1, reasoning={"deep": 1}, **{odd: 1})
        message(fronts, outer=1, tool_choice={"type": "auto", "deep": 1}, absent=None)
    names = ["a\\nb\\x1b" + "c" * 60, "deep", "inner", "outer"]
    assert sorted(caplog.messages) == [f"ignoring the field '{n}' in requests" for n in names]


def test_the_logged_names_are_bounded(serve, caplog):
    fronts = serve()
    respond(fronts, **{f"field{number}": 1 for number in range(2 * MAX_NAMES)})
    assert len(caplog.messages) == MAX_NAMES + 1
    assert "no more" in caplog.messages[-1]


def test_notes_on_a_chat_never_reach_the_prompt(serve):
    fronts = serve()

    def ask(notes):
        call = {"function": {"name": "get_weather", **notes}, **notes, "id": "a"}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "Hi", **notes}], **notes},
            {"role": "assistant", "tool_calls": [call], **notes},
            {"role": "tool", "tool_call_id": "a", "content": "Rain", **notes},
        ]
        fronts.chat(messages, tools=[WEATHER | notes | {"function": WEATHER["function"] | notes}])
        return fronts.backend.submitted[-1].prompt_ids

    assert ask(NOTES) == ask({})
    assert "messages.0.contnet" in fronts.refusal(messages=[HELLO[0] | {"contnet": "a"}])
    assert "unknown option 'id'" in fronts.refusal(messages=HELLO, id="1")
    assert "stream_options.id" in fronts.refusal(messages=HELLO, stream_options={"id": "1"})


def test_ignore_extends_to_every_route(serve, caplog):
    fronts = serve(unknown_fields="ignore")
    fronts.chat([HELLO[0] | {"newer": 1}], newer=1, top_k=3, stream_options={"newest": 1})
    assert fronts.backend.submitted[-1].options.top_k == 3
    fronts.complete(prompt="a", newer=1)
    post(fronts, "/tokenize", {"prompt": "a", "newer": 1})
    post(fronts, "/detokenize", {"tokens": [5], "newer": 1})
    request = pb.GenerateRequest(prompt="a")
    request.options.MergeFromString(b"\xb8\x3e\x01")
    assert fronts.stub.Generate(request).choices[0].text == "Hello there"
    logged = [line.split("'")[1] for line in caplog.messages]
    assert logged == ["newer", "newest", "GenerationOptions.999"]
    request.options.top_p = 2
    assert rpc_error(fronts.stub.Generate, request)[0] == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "penalty_alpha": 0.5}, "penalty_alpha"),
        ({"prompt": "a", "output_scores": True}, "output_scores"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call"),
    ],
)
def test_what_is_known_and_cannot_be_honoured_stays_refused(serve, body, name):
    assert name in serve(unknown_fields="ignore").refusal(**body)
