"""Ctrl-C at every point of a blocking call, and readers that fall behind or walk away."""

import inspect
import itertools
import subprocess
import sys
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import pytest

from shoal.cluster.client import Client
from shoal.cluster.client.relay import READ_AHEAD, relay
from shoal.engine.errors import Cancelled
from shoal.engine.messages import Delta
from tests.cluster.api.backends import ScriptedBackend
from tests.cluster.api.fronts import run, wait_for

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

STATEFUL = ("/grpc/_channel.py", "/threading.py", "/client/blocking.py", "/client/relay.py")


def was_interrupted(work, point):
    """Python runs signal handlers as a function starts, and as a built-in one returns."""
    points = itertools.count()

    def interrupt(frame, event, _):
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        counts = (starts or event == "c_return") and frame.f_code.co_filename.endswith(STATEFUL)
        if counts and next(points) == point:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(interrupt)
            work()
        finally:
            sys.setprofile(None)
        return False
    return True


def in_background(work, *arguments):
    """On a daemon thread, so that a wedged channel fails the test and does not hang the run."""
    future = Future()

    def settle():
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=settle, daemon=True).start()
    return future


@pytest.fixture
def relay_threads():
    """Gives the line that each of this test's is running. `threading` does not list them all."""

    def lines(earlier):
        frames = sys._current_frames()
        stacks = {key: traceback.extract_stack(frames[key]) for key in frames.keys() - earlier}
        return {
            key: stack[-1].line
            for key, stack in stacks.items()
            if any(frame.filename.endswith("/client/relay.py") for frame in stack)
        }

    earlier = set(lines(set()))
    return lambda: list(lines(earlier).values())


def unary_call(client, backend):
    return lambda: client.tokenize("a")


def start_of_a_stream(client, backend):
    stream = client.stream("a")
    return lambda: (next(stream), stream.close())


def middle_of_a_stream(client, backend):
    async def say_more():
        backend.host.on_events([Delta(backend.streams[-1], 0, 1, [3], " there")])

    stream = client.stream("a")
    next(stream)
    run(say_more())
    return lambda: (next(stream), stream.close())


@pytest.mark.parametrize("prepare", [unary_call, start_of_a_stream, middle_of_a_stream])
def test_an_interrupt_cancels_the_call_and_leaves_the_client_sound(serve, prepare, relay_threads):
    fronts = serve(ScriptedBackend(["Hello"], ending=None))

    def trial(point):
        with Client(fronts.address) as client:
            work = prepare(client, fronts.backend)  # holds the stream, lest the collector close it
            interrupted = was_interrupted(work, point)
            assert next(client.stream("a")).choices[0].text == "Hello"
            wait_for(lambda: not fronts.backend.streams)
        return interrupted

    point = 0
    while in_background(trial, point).result(60):
        point += 1
    assert point > 2
    wait_for(lambda: not relay_threads())


@pytest.fixture
def counting():
    """Starts a stream of 1,000 numbers. A gateway would merge them for a reader that is behind."""

    def count(request, context):
        return (b"%d" % number for number in range(1000))

    methods = {"Count": grpc.unary_stream_rpc_method_handler(count)}
    handler = grpc.method_handlers_generic_handler("Numbers", methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield lambda: channel.unary_stream("/Numbers/Count")(b"")
    server.stop(None).wait(30)


@pytest.mark.parametrize("catches_up", [True, False])
def test_only_a_few_replies_wait_for_a_slow_reader(counting, catches_up, relay_threads):
    read = []

    def noted(call):
        for reply in call:
            read.append(reply)
            yield reply

    with closing(relay(counting, noted)) as replies:
        assert next(replies) == b"0"
        wait_for(lambda: len(read) > READ_AHEAD)
        wait_for(lambda: any("permits.get" in line for line in relay_threads()))
        assert len(read) == 1 + READ_AHEAD
        if catches_up:
            assert list(map(int, replies)) == list(range(1, 1000))
    wait_for(lambda: not relay_threads())


def test_a_dropped_stream_is_cancelled_and_leaves_no_thread(serve, relay_threads):
    fronts = serve(ScriptedBackend(ending=None))
    with Client(fronts.address) as client:
        stream = client.stream("a")
        next(stream)
        assert relay_threads()
        del stream
        wait_for(lambda: not relay_threads() and not fronts.backend.streams)


def test_closing_the_client_ends_a_call_that_another_thread_waits_on(serve):
    fronts = serve(ScriptedBackend(ending=None))
    with Client(fronts.address) as client:
        pending = in_background(client.generate, "a")
        wait_for(lambda: fronts.backend.streams)
    assert isinstance(pending.exception(60), Cancelled)
    wait_for(lambda: not fronts.backend.streams)


def test_a_script_may_end_with_a_stream_open(serve):
    fronts = serve(ScriptedBackend(ending=None))
    script = "import sys, shoal.cluster.client as c; next(s := c.Client(sys.argv[1]).stream('a'))"
    command = [sys.executable, "-c", script, fronts.address]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    wait_for(lambda: fronts.log)
    assert fronts.log[0]["code"] == "CANCELLED"
