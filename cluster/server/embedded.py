"""A private Ray on loopback that cannot outlive the process that asked for it.

A keeper process starts the node in a session of its own, so that a signal meant for `shoal serve`
does not cut a drain short. The keeper's standard input closes however its parent ends, SIGKILL
included, and it then kills the session and removes the node's files.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from shoal.cluster.on_ray import ray_internals
from shoal.cluster.server import fork_server
from shoal.cluster.server.imports import import_quickly
from shoal.engine.errors import SetupError

_LONGEST_TEMP_PATH = 20  # Ray puts Unix sockets below it, and their paths end at about 100 bytes
_RESERVE_BYTES = 2**26  # enough for the logs of many replacements
_NEARLY_FULL_BYTES = 2**22

_PRIVACY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for a routable address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "SERVE_SOCKET_REUSE_PORT_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Ray shares the cores with the model, so its periodic work is switched off or slowed down.
_THRIFT = {
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # replicas keep to their own memory plan
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_local_fs_monitor_interval_ms": "10000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_io_context_monitor_probe_interval_ms": "10000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_ROTATION_MAX_BYTES": str(2**24),
}

# A first worker waits for the fork server's imports, which take long on a cold or busy host.
_PATIENCE = {"RAY_worker_register_timeout_seconds": "600"}


def private_ray_environment(proxy_host: str = "127.0.0.1") -> dict[str, str]:
    """What every process of the cluster needs in its environment before it imports Ray."""
    thrift = {name: os.environ.get(name, value) for name, value in (_THRIFT | _PATIENCE).items()}
    hook = ray_internals.PROXY_HOOK | {ray_internals.PROXY_HOST_VARIABLE: proxy_host}
    return thrift | _PRIVACY | hook | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


class EmbeddedNode:
    """Starts in the background. `parameters` are those of Ray's nodes, such as `num_gpus`."""

    def __init__(
        self, environment: dict[str, str], head_address: str | None = None, **parameters: Any
    ) -> None:
        parent = tempfile.gettempdir()
        parent = parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="shoal-", dir=parent))
        self._log = self.folder / "keeper.log"
        self._reserve = self.folder / "reserve"
        with self._reserve.open("wb") as reserve, suppress(OSError):
            if shutil.disk_usage(self.folder).free > 4 * _RESERVE_BYTES:
                os.posix_fallocate(reserve.fileno(), 0, _RESERVE_BYTES)
        self._daemons: list[psutil.Process] = []
        arguments = json.dumps({"head_address": head_address, **parameters})
        with self._log.open("wb") as log:
            self.keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self.folder), arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,
            )

    def wait_for_address(self) -> str:
        """Block until the node is up, and return the address of its cluster."""
        assert self.keeper.stdout is not None
        if address := self.keeper.stdout.readline().decode().strip():
            self._daemons = psutil.Process(self.keeper.pid).children()
            return address
        last_words = self._log.read_text(errors="replace").strip().splitlines() or ["no reason"]
        raise SetupError(f"Ray did not start: {last_words[-1]}")

    def is_alive(self) -> bool:
        try:
            return all(daemon.status() != psutil.STATUS_ZOMBIE for daemon in self._daemons)
        except psutil.NoSuchProcess:
            return False

    def free_some_disk(self) -> str | None:
        """Ray cannot start a process that it cannot log. Returns a warning, if there is news."""
        reserved = self._reserve.stat().st_size if self._is_disk_full() else 0
        if not reserved:
            return None
        os.truncate(self._reserve, max(reserved - 2 * _NEARLY_FULL_BYTES, 0))
        return f"the disk that holds {self.folder} is full; Ray is living on a reserve"

    def autopsy(self) -> str:
        """Move the logs to where `stop` leaves them, and say what can be told of the cause."""
        cause = f"the disk that holds {self.folder.parent} is full" if self._is_disk_full() else ""
        kept = self.folder.with_name(f"{self.folder.name}-logs")
        try:
            (self.folder / "session_latest" / "logs").rename(kept)
            kept.chmod(0o700)
        except OSError:
            return cause or "it left no logs"
        for name in ("raylet.err", "gcs_server.err"):
            with suppress(OSError):
                lines = (kept / name).read_text(errors="replace").splitlines()
                cause = cause or next(filter(str.strip, lines), "")[-300:]
        return f"{cause or 'a process was killed'}; its logs are kept in {kept}"

    def _is_disk_full(self) -> bool:
        return shutil.disk_usage(self.folder.parent).free < _NEARLY_FULL_BYTES

    def stop(self) -> None:
        """Kill every process of the node, frozen ones too, and remove its files."""
        if self.keeper.returncode is None:
            # Until the keeper is waited for, no other session can take its id.
            _sweep(self.keeper.pid, self.folder)
            self.keeper.communicate()


def _sweep(session: int, folder: Path) -> None:
    for _ in range(200):
        if not _kill_members(session):
            break
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


def _kill_members(session: int) -> bool:
    """Return whether there were any. The caller is spared."""
    found = False
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            is_member = pid != os.getpid() and os.getsid(pid) == session
            if is_member and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                os.kill(pid, signal.SIGKILL)
                found = True
    return found


def _keep(folder: Path, arguments: dict[str, Any]) -> None:
    threading.Thread(target=_watch, args=(folder,), daemon=True).start()
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        if sys.platform == "linux":  # macOS's own libraries do not survive a fork
            runs_models = arguments.get("num_cpus") != 0
            arguments["setup_worker_path"] = fork_server.start(folder, runs_models=runs_models)
        import_quickly("ray")
        node = ray_internals.start_node(folder, **arguments)
        print(node.gcs_address, file=answer)
    # Nothing is left to do but wait, so shed Ray's memory and threads.
    os.execv(sys.executable, [sys.executable, "-P", "-m", __spec__.name, str(folder)])


def _watch(folder: Path) -> None:
    os.read(0, 1)
    _sweep(os.getpid(), folder)
    os._exit(0)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        _keep(Path(sys.argv[1]), json.loads(sys.argv[2]))
    else:
        _watch(Path(sys.argv[1]))
