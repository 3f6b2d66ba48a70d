"""A Ray cluster laid out as the chart's: a head, a node for the gateway, and workers.

Each node has its own network namespace. Valkey keeps the head's state, and TLS is on.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil

from benchmarks.soak.network import HUB, Network
from benchmarks.soak.sandbox import SCRATCH
from shoal.cluster.client import Client
from shoal.cluster.server.embedded import EmbeddedNode, private_ray_environment
from tests.cluster.api.fronts import write_certificate
from tests.cluster.servers import ENVIRONMENT, PATIENCE_S, Endpoints, is_gone, wait_for

WORKERS = ("w1", "w2", "w3")
SEAT = "seat"  # a resource of which each worker has one
DISK = SCRATCH / "disk"

_GCS_PORT, _VALKEY_PORT = 6379, 6380
_FAULT_TOLERANCE = {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}  # as KubeRay sets it


class Testbed(Endpoints):
    def __init__(self, settings, logs=None):
        self.network = Network(("head", "front", *WORKERS))
        addresses = self.network.addresses
        super().__init__((8000, 9000), addresses["front"])
        self._admin_key = secrets.token_hex(16)
        self.settings = settings | {"host": addresses["front"], "admin_key": [self._admin_key]}
        self.nodes = {}
        self.on_status = lambda status: None
        self.last_status = None
        self._logs, self._head = logs, f"{addresses['head']}:{_GCS_PORT}"
        certificate, key = map(str, write_certificate(SCRATCH, addresses.values()))
        (SCRATCH / "ray_bootstrap_config.yaml").write_text("{}")
        self._environment = private_ray_environment() | ENVIRONMENT | _FAULT_TOLERANCE
        self._environment |= {
            # Ray gives a node up after five checks, and so about as soon as Shoal does a replica.
            "RAY_health_check_period_ms": str(200 * settings["stall_timeout_s"]),
            "HOME": str(SCRATCH),
            "RAY_USE_TLS": "1",
            "RAY_TLS_SERVER_CERT": certificate,
            "RAY_TLS_SERVER_KEY": key,
            "RAY_TLS_CA_CERT": certificate,
        }
        self._valkey_password = secrets.token_hex(16)
        DISK.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "disk", DISK], check=True)

    def start(self):
        options = {"bind": HUB, "port": _VALKEY_PORT, "requirepass": self._valkey_password}
        flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        valkey = subprocess.Popen(
            ["valkey-server", *flags, "--save", ""], stdout=subprocess.PIPE, cwd=SCRATCH, text=True
        )
        assert any("Ready to accept" in line for line in valkey.stdout), "Valkey did not start"
        self.start_nodes()

    def start_nodes(self):
        """Those that are not running, as Kubernetes would."""
        for hosts in (["head"], ["front", *WORKERS]):
            down = [h for h in hosts if h not in self.nodes or not self.nodes[h].is_alive()]
            for host in down:
                self.stop_node(host)
                self.nodes[host] = self._start_node(host)
            for host in down:
                self.nodes[host].wait_for_address()

    def stop_node(self, host):
        if node := self.nodes.pop(host, None):
            self._keep_logs(host, node)
            node.stop()

    def keep_logs(self):
        for host, node in self.nodes.items():
            self._keep_logs(host, node)

    def deploy(self, **changes):
        self.settings |= changes
        front = self.network.addresses["front"]
        command = [sys.executable, "-m", "benchmarks.soak.deploy", self._head, front]
        done = subprocess.run(
            ["ip", "netns", "exec", "front", *command, json.dumps(self.settings)],
            env=os.environ | self._environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == 0, done.stderr

    def operator(self):
        return Client(self.grpc_address, api_key=self._admin_key, reconnect_s=0)

    def status(self):
        """It waits for a gateway that is being replaced."""

        def ask():
            with suppress(httpx.TransportError):
                return Endpoints.status(self)

        self.on_status(status := wait_for(ask, "a gateway to answer"))
        self.last_status = status
        return status

    def wait_for_first_replicas(self):
        def has_started():
            assert "could not start" not in (death := self.status().last_death or ""), death
            return self.healthy()

        wait_for(has_started, "a first replica")
        self.settle()

    def settle(self):
        """Wait until every node and replica is back, each block is free and nothing is booked."""
        self.start_nodes()
        self.wait_until_at_rest(self.settings["replicas"] + self.settings["prefill_replicas"])

    def host_of(self, pid):
        session = os.getsid(pid)
        return next(host for host, node in self.nodes.items() if node.keeper.pid == session)

    def processes(self):
        return [each for each in psutil.Process().children(recursive=True) if not is_gone(each)]

    def gateways(self):
        def is_gateway(process):
            with suppress(psutil.NoSuchProcess):
                return "shoal:gateway" in "".join(process.cmdline())

        return list(filter(is_gateway, self.processes()))

    def _start_node(self, host):
        environment = self._environment
        parameters = {"node_ip_address": self.network.addresses[host], "num_gpus": 0}
        has_room = int(host in WORKERS)
        parameters |= {"num_cpus": has_room, "resources": {SEAT: has_room}}
        if host == "head":
            environment = environment | {"RAY_REDIS_ADDRESS": f"{HUB}:{_VALKEY_PORT}"}
            parameters |= {"gcs_server_port": _GCS_PORT, "redis_password": self._valkey_password}
        with self.network.on(host):
            return EmbeddedNode(environment, None if host == "head" else self._head, **parameters)

    def _keep_logs(self, host, node):
        if self._logs is not None:
            with suppress(OSError):
                kept = self._logs / f"{host}-{node.keeper.pid}"
                logs = node.folder / "session_latest" / "logs"
                shutil.copytree(logs, kept, dirs_exist_ok=True)
