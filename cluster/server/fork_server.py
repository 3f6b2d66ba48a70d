"""Imports once what the embedded Ray's workers need, and starts each of them as a fork.

A new process would spend seconds on Ray, torch and transformers. A fork has them at once, and
shares their memory with its siblings.
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from shoal.cluster.server import fork_request
from shoal.cluster.server.imports import import_quickly
from shoal.worker.devices.availability import has_gpu_hardware

_FOR_EVERY_WORKER = ("ray.serve", "shoal.cluster.app", "shoal.cluster.api.servers")
_FOR_MODELS = (
    "shoal.cluster.replica.changes",
    "shoal.worker.ranks.follower",
    "transformers.models.auto.tokenization_auto",
    "transformers.utils.type_validators",
)
_REQUEST_S = 60.0
_RETRY_S = 1.0


def start(folder: Path, *, runs_models: bool) -> str:
    """Returns the script with which Ray should start workers. Requests wait for the imports."""
    address = os.environ[fork_request.ADDRESS_VARIABLE] = str(folder / "forks")
    # An import may start CUDA's driver, which no fork could then use.
    modules = _FOR_EVERY_WORKER + _FOR_MODELS * (runs_models and not has_gpu_hardware())
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *modules],
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    return fork_request.__file__


def _preload(modules: list[str]) -> None:
    # As Ray sets it for each actor. It also keeps libraries from starting threads before a fork.
    with patch.dict(os.environ, OMP_NUM_THREADS=os.environ.get("OMP_NUM_THREADS", "1")):
        for name in modules:
            with suppress(Exception):  # the worker that needs it will say what is wrong
                import_quickly(name)
    gc.freeze()  # or a fork's first collection would copy every page


def _wait_to_be_forked(listener: socket.socket) -> bytes:
    """Returns in each child, with the request for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no worker lingers as a zombie
    while True:
        with suppress(OSError), listener.accept()[0] as connection:
            connection.settimeout(_REQUEST_S)
            with connection.makefile("rb") as file:
                request = file.readline()
            if request.endswith(b"\n") and _fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return request


def _fork() -> int:
    """Ray would wait minutes for a worker that never came."""
    while True:
        try:
            return os.fork()
        except OSError as error:
            print(f"cannot start a worker yet: {error}", file=sys.stderr, flush=True)
            time.sleep(_RETRY_S)


def _reseed() -> None:
    """Python does this for its own generator. A plug-in may draw from one of these."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _become_worker(command: list[str], environment: dict[str, str]) -> None:
    """Ray gives a worker a group of its own, and has the kernel kill it first for memory."""
    os.setpgid(0, 0)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ.update(environment)
    _reseed()
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    _preload(sys.argv[2:])
    with socket.socket(fileno=int(sys.argv[1])) as _listener:
        _request = _wait_to_be_forked(_listener)
    _become_worker(*json.loads(_request))
