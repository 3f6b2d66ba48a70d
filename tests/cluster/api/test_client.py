import socket
import subprocess
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.cluster.client import AsyncClient, Client
from shoal.cluster.client.requests import generate_request
from shoal.engine import errors
from shoal.protos import generation_pb2 as pb
from tests.cluster.api.backends import REPLICA, ScriptedBackend
from tests.cluster.api.fronts import HELLO, ROOT, WEATHER, WEATHER_CALL, missing, program, wait_for
from tests.engine.chat.templates import HERMES

PIECES = list("né 🙂 and more")


@pytest.fixture
def closed_address():
    with socket.socket() as unused:  # bound, so that nothing else takes the port, but not listening
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def generator(items):
    yield from items


def keys(items):
    return dict.fromkeys(items).keys()


def gateways(serve, pieces, cut, **settings):
    """One that stops after `cut` tokens and hangs, and one that finishes."""
    return serve(ScriptedBackend(pieces[:cut], None), **settings), serve(
        ScriptedBackend(pieces), **settings
    )


def test_generate_gives_what_the_unary_call_gives(tiny):
    options = {
        "temperature": 1,
        "seed": 3,
        "max_new_tokens": 9,
        "num_return_sequences": 2,
        "logprobs": 1,
    }
    expected = tiny.stub.Generate(pb.GenerateRequest(prompt="a", options=options, request_id="r"))
    with Client(tiny.address) as client:
        assert client.generate("a", request_id="r", **options) == expected
        assert client.generate(client.tokenize("a"), request_id="r", **options) == expected
        assert client.detokenize(client.tokenize(messages=HELLO)).startswith("<s>user: Hello")
        assert client.status().model_dump() == tiny.http.get("/status").json()


async def test_the_async_client_has_the_same_methods(serve):
    fronts = serve()
    async with AsyncClient(fronts.address) as client:
        assert (await client.generate(messages=HELLO, stop="x")).choices[0].text == "Hello there"
        assert await client.detokenize(await client.tokenize("né")) == "né"
        await client.drain_replica((await client.status()).replicas[0].id)
        with pytest.raises(errors.NotFound):
            await client.generate("a", model="other")
    assert fronts.backend.drained == [REPLICA]


def test_errors_are_typed(serve, closed_address):
    fronts = serve(ScriptedBackend(ending=None), api_key="key")
    with Client(fronts.address) as client, pytest.raises(errors.Unauthenticated):
        client.status()
    with Client(closed_address) as client, pytest.raises(errors.Unavailable, match=closed_address):
        client.generate("a")
    with Client([closed_address, fronts.address], api_key="key") as client:
        for prompt, arguments in [("", {}), ([2**40], {}), ("a", {"temprature": 1})]:
            with pytest.raises(errors.InvalidRequest):
                client.generate(prompt, **arguments)
        with pytest.raises(errors.DeadlineExceeded):
            client.generate("a", timeout=0.1)
        for refusal in (errors.Overloaded("full"), errors.Unavailable("no replica")):
            fronts.backend.refusal = refusal
            with pytest.raises(type(refusal)):
                client.generate("a")


def test_a_callers_own_error_class_is_never_raised():
    class Mine(errors.ShoalError):
        pass

    assert type(errors.error_for(Mine.code, "broken")) is errors.ShoalError


def test_tool_choice_has_openais_shapes():
    def sent(choice):
        tools = [WEATHER, {"function": {"name": "none"}}]
        request = generate_request(None, {"messages": HELLO, "tools": tools, "tool_choice": choice})
        return request.tool_choice, len(request.tools)

    assert sent(WEATHER) == (WEATHER["function"]["name"], 2)
    assert sent({"allowed_tools": {"mode": "required", "tools": [WEATHER]}}) == ("required", 1)
    for wrong in ({"function": {"name": "none"}}, {"type": "custom"}):
        with pytest.raises(errors.InvalidRequest, match="tool_choice"):
            sent(wrong)


@pytest.mark.parametrize("collection", [tuple, set, frozenset, deque, iter, generator, keys])
@pytest.mark.parametrize(
    "arguments",
    [
        {"stop": ["end"]},
        {"stop_strings": ["end"]},
        {"stop": ["end"], "stop_strings": ["over"]},
        {"stop": [], "suppress_tokens": []},
        {"token_ids": [5], "eos_token_id": [6], "stop_token_ids": [7], "negative_prompt_ids": [8]},
        {"bad_words_ids": [(5, 6)], "sequence_bias": [((7,), 1.0)], "logits_processors": ["mine"]},
    ],
    ids="+".join,
)
def test_any_iterable_stands_for_a_list(collection, arguments):
    given = {name: collection(items) for name, items in arguments.items()}
    assert generate_request(None, given) == generate_request(None, arguments)


def test_prompts_messages_and_tools_may_be_generators():
    assert generate_request(generator([5, 6]), {}).token_ids == [5, 6]
    chat = {"messages": HELLO, "tools": [WEATHER]}
    lazy = {name: generator(items) for name, items in chat.items()}
    forced = {"tool_choice": WEATHER}
    assert generate_request(None, lazy | forced) == generate_request(None, chat | forced)


@pytest.mark.parametrize("stop", [5, [5], {"end": 1}, ""])
def test_a_stop_that_is_not_text_is_refused_by_name(stop):
    with pytest.raises(errors.InvalidRequest, match="stop"):
        generate_request("a", {"stop": stop})


async def test_closing_a_stream_cancels_it(serve):
    fronts = serve(ScriptedBackend(ending=None))
    with Client(fronts.address) as client:
        stream = client.stream("a")
        next(stream)
        stream.close()
        wait_for(lambda: not fronts.backend.streams)
    async with AsyncClient(fronts.address) as client:
        stream = client.stream("a")
        await anext(stream)
        await stream.aclose()
        wait_for(lambda: not fronts.backend.streams)


async def test_a_stream_moves_to_the_next_gateway(serve):
    lost, spare = gateways(serve, PIECES, 5)
    text = ""
    async with AsyncClient([lost.address, spare.address]) as client:
        async for reply in client.stream("a", temperature=1):
            text += reply.choices[0].text
            if text == "né 🙂 ":
                lost.stop()
    assert (text, reply.usage.completion_tokens) == ("".join(PIECES), len(PIECES))
    (first,), (second,) = lost.backend.submitted, spare.backend.submitted
    assert first.options == second.options
    assert second.resume[0].text_offset == 5


def test_a_stream_moves_in_the_middle_of_a_tool_call(serve):
    pieces = list(f"<think>Hm</think>So{WEATHER_CALL}")
    lost, spare = gateways(serve, pieces, len(pieces) - 20, chat_template=HERMES)
    with Client([lost.address, spare.address]) as client, ThreadPoolExecutor() as threads:
        pending = threads.submit(client.generate, messages=HELLO, tools=[WEATHER])
        wait_for(lambda: lost.backend.streams)
        client.status()  # on the same connection, so the start of the call has arrived
        lost.stop()
        (choice,) = pending.result().choices
    assert spare.backend.submitted[0].resume
    assert (choice.reasoning, choice.text) == ("Hm", "So")
    assert [(c.name, c.arguments) for c in choice.tool_calls] == [
        ("get_weather", '{"city": "Paris"}')
    ]
    assert choice.finish_reason == pb.FINISH_REASON_TOOL_CALLS


def test_a_stream_waits_a_bounded_time_for_its_only_gateway_to_return(serve):
    lost = serve(ScriptedBackend(["a"], None))
    with Client(lost.address) as patient, Client(lost.address, reconnect_s=0.1) as hasty:
        kept, dropped = patient.stream("a"), hasty.stream("a")
        assert next(kept).choices[0].text == next(dropped).choices[0].text == "a"
        lost.stop()
        with pytest.raises(errors.Unavailable):
            next(dropped)
        serve(ScriptedBackend(["a", "b"]), grpc_port=int(lost.address.rpartition(":")[2]))
        assert "".join(reply.choices[0].text for reply in kept) == "b"


def test_the_node_example_streams_and_resumes(serve):
    example = ROOT / "examples" / "node"
    node = program("node")
    if not (example / "node_modules").is_dir():
        missing("run npm ci in examples/node")
    lost, spare = gateways(serve, PIECES, 5)
    command = [node, "client.js", "Hello", lost.address, spare.address]
    with subprocess.Popen(command, cwd=example, stdout=subprocess.PIPE, encoding="utf-8") as client:
        start = client.stdout.read(5)
        lost.stop()
        assert start + client.stdout.read() == f"{''.join(PIECES)}\n[{len(PIECES)} tokens]\n"
    assert client.returncode == 0
    assert lost.backend.submitted[0].options == spare.backend.submitted[0].options


def test_a_port_out_of_range_is_refused_and_not_wrapped_round():
    with pytest.raises(errors.SetupError, match="65535"):
        Client("127.0.0.1:99999")
