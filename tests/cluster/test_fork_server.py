"""The fork server with a script in place of Ray's worker, and no Ray."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from shoal.cluster.server import fork_request, fork_server
from tests.cluster.servers import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Ray starts its workers")

WORKER = """
import json, os, sys
seen = {"arguments": sys.argv[2:], "preloaded": "wave" in sys.modules, "job": os.environ["JOB"]}
seen |= {"pid": os.getpid(), "group": os.getpgid(0), "script": os.path.basename(sys.argv[0])}
import numpy.random
seen["draw"] = numpy.random.random()
with open(sys.argv[1] + ".part", "w") as file:
    json.dump(seen, file)
os.rename(sys.argv[1] + ".part", sys.argv[1])
"""


@pytest.fixture
def start_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    (tmp_path / "worker.py").write_text(WORKER)
    (tmp_path / "setup_worker.py").write_text("import sys; del sys.argv[1]" + WORKER)

    def start(job, *arguments):
        script, report = tmp_path / "worker.py", tmp_path / job
        environment = os.environ | {fork_request.ADDRESS_VARIABLE: "forks", "JOB": job}
        command = [sys.executable, fork_request.__file__, script, report, *arguments]
        subprocess.run(command, env=environment, check=True, timeout=120)
        wait_for(report.exists, "the worker's report")
        return json.loads(report.read_text())

    with socket.create_server("forks", family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-m", fork_server.__name__, str(listener.fileno())]
        server = subprocess.Popen(
            [*command, "no_such_module", "wave", "numpy.random"], pass_fds=[listener.fileno()]
        )
    yield start
    server.kill()
    server.wait()


def test_workers_are_forks_unless_they_have_a_runtime_environment(start_worker):
    with socket.socket(socket.AF_UNIX) as cut_short:
        cut_short.connect("forks")
        cut_short.sendall(b'[["worker')
    draws = set()
    for job in ("first", "second"):
        seen = start_worker(job, "--language=PYTHON", "--serialized-runtime-env-context={}", "-x")
        assert (seen["preloaded"], seen["job"], seen["arguments"]) == (True, job, ["-x"])
        draws.add(seen["draw"])
        assert seen["group"] == seen["pid"]
        wait_for(lambda pid=seen["pid"]: not psutil.pid_exists(pid), "it to be collected")
    assert len(draws) == 2
    seen = start_worker("third", '--serialized-runtime-env-context={"env_vars": {"A": "1"}}')
    assert (seen["preloaded"], seen["script"]) == (False, "setup_worker.py")


def test_a_fork_that_fails_is_tried_again(monkeypatch, capsys):
    fork = Mock(side_effect=[BlockingIOError("no more processes"), 7])
    monkeypatch.setattr(fork_server, "os", SimpleNamespace(fork=fork))
    monkeypatch.setattr(fork_server, "_RETRY_S", 0)
    assert fork_server._fork() == 7
    assert "no more processes" in capsys.readouterr().err
