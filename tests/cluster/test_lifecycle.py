"""How `shoal serve` starts, refuses to start, and ends."""

import os
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest

from shoal.cluster.cli import run
from tests.cluster.servers import Server, is_gone, wait_for
from tests.cluster.traffic import LONG, Traffic

pytestmark = pytest.mark.ray


def ray_folder(server):
    logs = wait_for(lambda: server.errors.partition("Ray's logs are in ")[2], "Ray to start")
    return Path(logs.splitlines()[0]).parents[1]


def refusal(server):
    """The one line that a server which cannot start ends with."""
    assert server.process.wait(120) == 1
    assert server.output == ""
    assert "Traceback" not in server.errors
    return server.errors.splitlines()[-1]


async def test_sigterm_turns_unready_and_lets_streams_finish(tiny_llama, tmp_path, check_parity):
    kinds = {f"stream {number}": LONG for number in range(20)}
    (tmp_path / "tokenizers.py").write_text("raise ImportError('the working folder came first')")
    with Server(tmp_path, tiny_llama, own_group=True, num_blocks=512) as server:
        check_parity(server)
        processes, folder = server.processes(), ray_folder(server)
        mapped = {m.path for p in processes for m in p.memory_maps() if "/dev/shm" in m.path}

        def terminate():
            os.killpg(server.process.pid, signal.SIGTERM)  # as systemd and `timeout` do
            wait_for(lambda: server.http.get("/health").status_code == 503, "it to turn unready")
            assert server.http.get("/live").status_code == 200
            assert server.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503

        async with server.async_client() as client:
            answers = await Traffic(client, tmp_path).run(kinds, terminate)
        assert [generated for *_, generated in answers.values()] == [LONG["max_new_tokens"]] * 20
        assert server.process.wait(60) == 0
    assert all(map(is_gone, processes))
    assert not any(map(os.path.exists, [folder, *mapped]))
    assert len(server.output.splitlines()) == 20 + 4 + 1
    assert "SIGTERM received" not in server.errors


def test_the_only_replica_serves_until_it_is_replaced_and_a_dead_ray_leaves_its_logs(
    tiny_llama, tmp_path
):
    with Server(tmp_path, tiny_llama, num_blocks=64) as server, server.client() as client:
        [old] = server.ready_replicas()
        process = psutil.Process(old.ranks[0].pid)
        client.drain_replica(old.id)

        def is_replaced():
            ready = server.ready_replicas()
            assert ready
            assert client.generate([5], max_new_tokens=1).choices
            return [replica.id for replica in ready] != [old.id] and is_gone(process)

        wait_for(is_replaced, "the replacement")
        assert len(server.wait_until_at_rest(1).replicas) == 1
        assert server.status().last_death is None

        next(each for each in server.processes() if each.name() == "raylet").kill()
        assert server.process.wait(60) == 1
    kept = Path(server.errors.partition("its logs are kept in ")[2].splitlines()[0])
    assert (kept / "raylet.out").exists()
    shutil.rmtree(kept)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_while_loading_leaves_nothing(tiny_llama, tmp_path, number):
    server = Server(tmp_path, tiny_llama)
    try:
        folder, processes = ray_folder(server), server.processes()
        next(p for p in processes if p.name() == "raylet").suspend()
        server.process.send_signal(number)
        server.process.wait(60)
    finally:
        server.stop()
    wait_for(lambda: all(map(is_gone, processes)) and not folder.exists(), "the clean-up", 30)
    assert "Traceback" not in server.errors


def test_a_wrong_model_is_one_line(tmp_path):
    server = Server(tmp_path, "nobody/no-such-model", {"HF_HUB_OFFLINE": "1"})
    assert "nobody/no-such-model" in refusal(server)
    assert len(server.errors.splitlines()) == 1


def test_too_few_gpus_is_one_line(tiny_llama, tmp_path):
    server = Server(tmp_path, tiny_llama, device="cuda", tensor_parallel=1024)
    assert "1024 GPU(s) are needed" in refusal(server)
    assert len(server.errors.splitlines()) == 1


def test_a_replica_that_cannot_start_ends_the_command(tiny_llama, tmp_path):
    server = Server(tmp_path, tiny_llama, logits_processors={"mine": "no_such_module:make"})
    assert "no_such_module" in refusal(server)
    assert not ray_folder(server).exists()


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_taken_port_is_one_line(tiny_llama, capsys, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        ports = {"--port": "0", "--grpc-port": "0"} | {flag: str(port)}
        assert run(["serve", tiny_llama, *(word for pair in ports.items() for word in pair)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert f"port {port} is in use" in line
    assert line.endswith(flag)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--replicas", "4:2"], "--replicas: the minimum, 4, is above the maximum, 2"),
        (["--replicas", "0"], "at least one replica"),
        (["--tensor-parallel", "two"], "--tensor-parallel"),
        (["--port", "7", "--grpc-port", "7"], "each needs its own"),
        (["stray"], "stray"),
        (["--served-model-name", "a", "--port", "0", "stray"], "stray"),
    ],
)
def test_a_bad_flag_is_one_line(capsys, flags, complaint):
    assert run(["serve", "model", *flags]) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line


@pytest.mark.parametrize(
    ("line", "model", "names"),
    [
        ("m FLAG a b --port 1", "m", "a b"),
        ("m FLAG a b FLAG c FLAG=d", "m", "a b c d"),
        ("FLAG a m", "m", "a"),
        ("FLAG a b m --port 1", "m", "a b"),
        ("FLAG a m FLAG b", "m", "a b"),
        ("FLAG a b --port 1 m", "m", "a b"),
        ("--config with-model FLAG a b", "saved", "a b"),
        ("--config with-model FLAG a -- m", "m", "a"),
        ("--config without FLAG a m", "m", "a"),
    ],
)
def test_several_names_may_follow_one_flag(tmp_path, monkeypatch, line, model, names):
    served = []
    monkeypatch.setattr("shoal.cluster.server.supervisor.run_server", served.append)
    monkeypatch.chdir(tmp_path)
    Path("with-model").write_text("model: saved")
    Path("without").write_text("port: 1")
    assert run(["serve", *line.replace("FLAG", "--served-model-name").split()]) == 0
    assert (served[0].model, served[0].served_model_name) == (model, names.split())
