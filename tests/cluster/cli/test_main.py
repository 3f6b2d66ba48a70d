import json
import signal
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.cluster.cli.flags import first_key
from shoal.cluster.terminal import printable, to_json

COMMANDS = ("serve", "generate", "batch", "chat", "status", "plan", "bench", "simulate", "doctor")


@pytest.mark.parametrize(("keys", "first"), [("a, b", "a"), ('["a", "b"]', "a"), ("[a,b", "[a")])
def test_a_servers_list_of_keys_works_for_its_clients(keys, first):
    assert first_key(keys) == first


def test_help_lists_every_command_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "shoal.cluster.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "ray", "grpc", "pydantic", "numpy", "aiohttp"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(shoal, command):
    assert shoal(command, "--help").out.startswith(f"Usage: shoal {command}")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["stats"], "status"),
        (["status", "--wach"], "--watch"),
        (["status", "--server", "http://127.0.0.1:8000"], "gRPC address"),
        (["generate", "Hi", "--set", "top_q=1"], "unknown option 'top_q'"),
        (["generate", "Hi", "--set", "top_p"], "NAME=VALUE"),
        (["chat", "--set", "timeout=soon"], "unknown option 'timeout'"),
        (["generate", "absent.jsonl"], "cannot read absent.jsonl"),
        (["bench", "--workload", "chatt"], "single, chat, prefix"),
        (["bench", "--prompt-tokens", "9:3"], "32:256"),
        (["bench", "--rate", "nan"], "--rate"),
        (["bench", "--plot", "absent/plot.png"], "cannot write"),
        (["simulate", "trace", "--replicas", "4:2"], "--replicas"),
        (["simulate", "trace", "--routing", "best"], "cache-aware"),
        (["simulate", "trace", "--plot", "plot.gif"], ".png"),
        (["simulate", "\x1b[2Jtrace"], r"cannot read \x1b[2Jtrace"),
    ],
)
def test_a_mistake_gets_one_line(shoal, args, message):
    result = shoal(*args)
    assert result.failed_with(message), result


@pytest.mark.parametrize(
    "line",
    [
        "status --server {}",
        "status --watch --server {}",
        "chat --server {}",
        "generate Hi --server {}",
        "generate --input - --server {}",
        "bench {}",
        "bench http://{}",
    ],
)
def test_an_unreachable_server_gets_one_line(shoal, line):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        result = shoal(*line.format(address).split(), stdin='"one"\n"two"\n')
    assert result.failed_with("cannot reach"), result
    assert address in result.err


@pytest.mark.parametrize("args", [["status", "--watch", "--json"], ["generate", "Hi"]])
def test_ctrl_c_gets_one_line(fronts, args):
    fronts.backend.ending = None
    command = [sys.executable, "-m", "shoal.cluster.cli", *args]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run that was started in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=30)
    assert (process.returncode, errors) == (130, b"shoal: interrupted\n")


@given(st.text(st.sampled_from('a é\n\t\r\x00\x1b\x7f\x9b\u202e\u2028\\"')))
def test_no_control_character_is_printed_and_json_stays_exact(text):
    assert not set(printable(text) + to_json(text)) & set("\r\x00\x1b\x7f\x9b\u202e")
    assert json.loads(to_json(text)) == text
    assert len(to_json(text).splitlines()) == 1
