"""`shoal serve` as a real process, for tests and for the soak."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from shoal.cluster.client import AsyncClient, Client
from shoal.cluster.status import ClusterStatus
from tests.cluster import plugins

ROOT = Path(__file__).parents[2]
PATIENCE_S = 180
COMMAND = [sys.executable, "-P", "-m", "shoal.cluster.cli"]  # the same path as `shoal` has
# Replicas import the plug-ins from the checkout.
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "SHOAL_THREADS": "1"}


def wait_for(condition, what, timeout_s=PATIENCE_S):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


def free_ports(count):
    """Above Ray's worker ports and below the kernel's own, so that nothing else takes them."""
    ports = []
    for port in random.SystemRandom().sample(range(20000, 30000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Endpoints:
    """The two ports of a running application."""

    def __init__(self, ports=None, host="127.0.0.1"):
        self.port, self.grpc_port = ports or free_ports(2)
        self.url = f"http://{host}:{self.port}"
        self.grpc_address = f"{host}:{self.grpc_port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE_S, trust_env=False)

    # Unless asked, these clients never retry, which would hide a stream that the server lost.
    def client(self, reconnect_s=0):
        return Client(self.grpc_address, reconnect_s=reconnect_s)

    def async_client(self, reconnect_s=0):
        return AsyncClient(self.grpc_address, reconnect_s=reconnect_s)

    def healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200

    def status(self):
        return ClusterStatus.model_validate(self.http.get("/status").raise_for_status().json())

    def ready_replicas(self):
        return [replica for replica in self.status().replicas if replica.state == "ready"]

    def wait_until_at_rest(self, replicas):
        """Wait until that many replicas are ready, every block is free and nothing is booked."""

        def at_rest():
            status = self.status()
            idle = [
                r.state == "ready" and r.free_blocks == r.total_blocks and not r.running + r.waiting
                for r in status.replicas
            ]
            booked = status.router.pid is None or status.router.bookings or status.queued
            return status if idle == [True] * replicas and not booked else None

        return wait_for(at_rest, f"{replicas} idle replicas and an empty router")


class Server(Endpoints):
    """`settings` are the config file's keys. It is a context manager that waits until ready.

    With `models` among them, `model` is None.
    """

    def __init__(self, folder, model, environment=None, *, own_group=False, ports=None, **settings):
        super().__init__(ports)
        self.model = str(model)
        self.settings = {"dtype": "float32", "logits_processors": plugins.REGISTERED} | settings
        config = Path(folder) / "config.yaml"
        config.write_text(json.dumps(self.settings))
        self._output, self._errors = Path(folder) / "stdout", Path(folder) / "stderr"
        flags = ["--config", config, "--port", self.port, "--grpc-port", self.grpc_port]
        with self._output.open("w") as output, self._errors.open("w") as errors:
            self.process = psutil.Popen(
                [*COMMAND, "serve", *[self.model] * (model is not None), *map(str, flags)],
                stdout=output,
                stderr=errors,
                cwd=folder,
                env=os.environ | ENVIRONMENT | (environment or {}),
                process_group=0 if own_group else None,
            )

    def __enter__(self):
        def ready():
            assert self.process.poll() is None, self.errors
            return "is served at" in self.errors

        try:
            wait_for(ready, "the server to start")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.http.close()
        if self.process.poll() is None:
            self.process.terminate()
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                self.process.wait(90)
                return
            self.process.kill()

    @property
    def output(self):
        return self._output.read_text()

    @property
    def errors(self):
        return self._errors.read_text()

    def processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def listeners(self):
        return listeners(self.processes())

    def gateways(self):
        return [process for process, address in self.listeners() if address.port == self.port]


def listeners(processes):
    """Each listening TCP socket, with its process."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            found += [(process, s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN]
    return found
