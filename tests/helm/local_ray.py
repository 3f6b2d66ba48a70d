"""A Ray on loopback that stands in for the chart's pods, with a node for each."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from shoal.cluster.server.embedded import EmbeddedNode, private_ray_environment
from tests.cluster.servers import ENVIRONMENT, PATIENCE_S, free_ports, wait_for

SECRETS = {"keys": {name: secrets.token_hex(8) for name in ("api-key", "admin-key", "metrics-key")}}
METERED_KEY = secrets.token_hex(8)
SECRETS["keys"]["tenants"] = json.dumps({"metered": {"api_key": METERED_KEY}})
AGENT_PORT = 52365


class LocalRay:
    """The head is `ray start` with the chart's flags. Other nodes take its resources and labels.

    Every gateway listens on the same two ports, and the kernel picks one as a Service would.
    """

    def __init__(self, manifest, folder):
        self.manifest, self.folder = manifest, folder
        self.home = folder / "home"
        self.home.mkdir()
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # as in the image
        self._private = private_ray_environment() | {"SERVE_SOCKET_REUSE_PORT_ENABLED": "1"}
        del self._private["RAY_SERVE_LOG_TO_STDERR"]  # pods have Ray's default
        self._gcs_port, self._dashboard_port, self._agent_port, self._client_port = free_ports(4)
        self.address = f"127.0.0.1:{self._gcs_port}"
        self.dashboard = httpx.Client(
            base_url=f"http://127.0.0.1:{self._dashboard_port}",
            headers={"authorization": f"Bearer {self._private['RAY_AUTH_TOKEN']}"},
            timeout=PATIENCE_S,
            trust_env=False,
        )
        self.nodes = {}
        self._stack = ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.dashboard.close()
        self._stack.close()

    def environment(self, pod):
        """That of a pod such as "gateway-0", with its volumes moved into a folder of its own."""
        files = self.folder / pod
        (files / "tmp").mkdir(parents=True, exist_ok=True)
        variables = self.manifest.environment(pod.partition("-")[0], SECRETS)
        moved = {name: f"{files}{text}" for name, text in variables.items() if text[:1] == "/"}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        image = {"HOME": str(self.home), "TMPDIR": str(files / "tmp"), "PATH": path}
        return (
            self._private | ENVIRONMENT | image | variables | moved | {"RAY_ADDRESS": self.address}
        )

    def start_head(self):
        group = self.manifest.groups["head"]
        files = tempfile.mkdtemp(prefix="shoal-", dir="/tmp")  # short enough for Unix sockets
        self._stack.callback(shutil.rmtree, files, ignore_errors=True)
        flags = group["rayStartParams"] | {
            "labels": ",".join(f"{key}={value}" for key, value in group["labels"].items()),
            "node-ip-address": "127.0.0.1",
            "port": self._gcs_port,
            "dashboard-host": "127.0.0.1",
            "dashboard-port": self._dashboard_port,
            "dashboard-agent-listen-port": self._agent_port,
            "ray-client-server-port": self._client_port,
            "min-worker-port": 0,
            "max-worker-port": 0,
            "temp-dir": files,
            "plasma-directory": files,
        }
        command = ["ray", "start", "--head", "--block", "--no-monitor"]
        log = self.folder / "head.log"
        with log.open("w") as output:
            self.head = psutil.Popen(
                [*command, *(f"--{flag}={value}" for flag, value in flags.items())],
                env=os.environ | self.environment("head") | {"TMPDIR": files},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._stack.callback(self._stop_head)

        def started():
            assert self.head.poll() is None, log.read_text()
            return self.probe("head", "startupProbe")

        wait_for(started, "the head")

    def start_node(self, pod):
        group = self.manifest.groups[pod.partition("-")[0]]
        numbers = {
            flag.replace("-", "_"): int(text)
            for flag, text in group["rayStartParams"].items()
            if flag != "object-store-memory"
        }
        environment = self.environment(pod) | {"TMPDIR": "/tmp"}
        node = EmbeddedNode(environment, self.address, labels=group["labels"], **numbers)
        self.nodes[pod] = node
        self._stack.callback(node.stop)

    def deploy(self, serve_config):
        """As KubeRay does."""
        self.dashboard.put("/api/serve/applications/", json=serve_config).raise_for_status()

    def application(self):
        return self.dashboard.get("/api/serve/applications/").json()["applications"]["shoal"]

    def probe(self, pod, kind):
        """Only the head has Ray's agent here, so it answers for that of every pod."""
        probe = self.manifest.container(pod.partition("-")[0])[kind]
        if "exec" in probe:
            return self.run(pod, probe["exec"]["command"]).returncode == 0
        port = probe["httpGet"]["port"]
        port = self._agent_port if port == AGENT_PORT else port
        url = f"http://127.0.0.1:{port}{probe['httpGet']['path']}"
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False).status_code == 200

    def run(self, pod, command):
        environment = os.environ | self.environment(pod)
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S
        )

    def processes(self, pod):
        root = self.head if pod == "head" else psutil.Process(self.nodes[pod].keeper.pid)
        return [root, *root.children(recursive=True)]

    def _stop_head(self):
        with suppress(psutil.NoSuchProcess):
            for process in self.processes("head"):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.head.wait()
