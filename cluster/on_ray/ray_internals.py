"""Uses of Ray's private API. tests/cluster/on_ray/test_ray_internals.py fails if one moves."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from shoal.cluster.on_ray import idle_agents

# Read by Serve's proxy, which calls the named function before it binds its ports.
PROXY_HOOK = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.adjust_proxy_listeners"}
PROXY_HOST_VARIABLE = "_SHOAL_PROXY_HOST"

_STORE_NAMESPACE = "shoal"


def start_node(
    folder: Path,
    head_address: str | None = None,
    node_ip_address: str = "127.0.0.1",
    **parameters: Any,
) -> Any:
    """Start a Ray node with none of the processes that only watch it.

    `ray.init` always starts a dashboard process, even with the dashboard and usage statistics
    off, and that process probes cloud metadata addresses. No public setting stops it.
    """
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class BareNode(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

        def start_head_processes(self) -> None:
            with _home_that_stops_probes(folder):
                super().start_head_processes()  # type: ignore[no-untyped-call]

    settings = RayParams(
        node_ip_address=node_ip_address,
        gcs_address=head_address,
        temp_dir=str(folder),
        plasma_directory=str(folder),  # the store holds next to nothing, and /dev/shm may be tiny
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        **parameters,
    )

    def python_for(component: str, *_: object, **__: object) -> list[str]:
        is_agent = component in ("dashboard_agent", "runtime_env_agent")
        return [sys.executable, "-u", *["-P", "-m", idle_agents.__name__, component] * is_agent]

    with patch.object(services, "_build_python_executable_command_memory_profileable", python_for):
        return BareNode(settings, head=head_address is None, shutdown_at_exit=False)


@contextmanager
def without_error_listener() -> Iterator[None]:
    """Around `ray.init`, so that the cluster may end at any moment afterwards.

    A driver's listener only prints what becomes of Ray's processes. It subscribes on a thread of
    its own, which ends with a traceback if the head goes away first.
    """
    from ray._private import worker

    with patch.object(worker, "listen_error_messages", lambda *_: None):
        yield


def session_folder() -> Path:
    """Where Ray keeps its files on this node, for as long as it runs."""
    from ray._private.worker import global_worker

    node: Any = global_worker.node
    return Path(node.get_session_dir_path())


@contextmanager
def _home_that_stops_probes(folder: Path) -> Iterator[None]:
    """A second guard: whatever finds this file in its home takes the cloud to be known."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with patch.dict(os.environ, HOME=str(folder)):
        yield


def share_if_first(key: str, value: str) -> bool:
    """Ray's head has a store that outlives actors, and no public way to it."""
    from ray.experimental import internal_kv

    return not internal_kv._internal_kv_put(key, value, overwrite=False, namespace=_STORE_NAMESPACE)


def shared_value(key: str) -> str | None:
    from ray.experimental import internal_kv

    value = internal_kv._internal_kv_get(key, namespace=_STORE_NAMESPACE)
    return None if value is None else value.decode()


def shared_keys(prefix: str) -> list[str]:
    from ray.experimental import internal_kv

    return [
        key.decode() for key in internal_kv._internal_kv_list(prefix, namespace=_STORE_NAMESPACE)
    ]


def stop_sharing(key: str) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_del(key, namespace=_STORE_NAMESPACE)


def bind_replica_to_node_address(host: str) -> None:
    """Serve opens a port on every interface in each replica, after the constructor has run."""
    replica: Any = sys.modules["ray.serve._private.replica"]
    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: bind(server, _on(host, address))


def serve_actor(name: str) -> Any:
    """Serve names its actors in a namespace that is not that of the code which they run."""
    import ray
    from ray.serve._private.constants import SERVE_NAMESPACE

    return ray.get_actor(name, namespace=SERVE_NAMESPACE)


def when_stopping(tell: Callable[[], object]) -> None:
    """Call `tell` as Serve starts to wait for this replica's requests. It has no hook for that."""
    replica: Any = sys.modules["ray.serve._private.replica"].Replica
    wait = replica._drain_ongoing_requests

    async def tell_and_wait(self: object, *args: Any, **kwargs: Any) -> None:
        tell()
        await wait(self, *args, **kwargs)

    replica._drain_ongoing_requests = tell_and_wait


def adjust_proxy_listeners() -> list[object]:
    """Returns the middleware to add, which is none.

    Serve's proxy takes a host for HTTP only. And unless it may share its port with any other
    server, it cannot bind one whose last connections the kernel still remembers.
    """
    from ray.serve._private import default_impl, http_util

    vars(http_util)["socket"] = SimpleNamespace(**vars(socket) | {"socket": _RebindingSocket})
    module: Any = default_impl
    bind, host = module.add_grpc_address, os.environ[PROXY_HOST_VARIABLE]
    module.add_grpc_address = lambda server, address: bind(server, _on(host, address))
    return []


class _RebindingSocket(socket.socket):
    def bind(self, address: Any, /) -> None:
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        super().bind(address)


def _on(host: str, address: str) -> str:
    port = address.rpartition(":")[2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
