"""Fails when a private name that `shoal.cluster.on_ray.ray_internals` leans on has moved.

Whether the patches take effect is tested on live servers, by their sockets and processes.
"""

import inspect
from importlib import import_module
from pathlib import Path

import pytest

from shoal.cluster.on_ray import idle_agents


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("module", "function", "uses"),
    [
        ("ray._private.node", "Node.start_head_processes", "self.start_api_server("),
        ("ray._private.worker", "connect", "target=listen_error_messages,"),
        ("ray._private.worker", "connect", "if log_to_driver:"),
        ("ray._private.services", "start_raylet", "_command_memory_profileable("),
        ("ray._private.services", "start_raylet", 'f"--session-dir={session_dir}"'),
        ("ray._private.services", "start_raylet", "setup_worker_path,"),
        ("ray._common.usage.usage_lib", "get_cluster_config_to_report", "cluster_config_file_path"),
        ("ray.serve._private.replica", "Replica._on_initialized", "add_port_to_grpc_server("),
        (
            "ray.serve._private.grpc_util",
            "start_grpc_server",
            "default_impl import add_grpc_address",
        ),
        (
            "ray.serve._private.replica",
            "Replica._perform_graceful_shutdown",
            "self._drain_ongoing_requests(",
        ),
        ("ray.experimental.internal_kv", "_internal_kv_put", "(key, value, overwrite, namespace)"),
        ("ray.experimental.internal_kv", "_internal_kv_get", "(key, namespace)"),
        ("ray.serve._private.http_util", "start_asgi_http_server", "sock = socket.socket("),
        (
            "ray.serve._private.http_util",
            "configure_http_middlewares",
            "PROXY_CALLBACK_IMPORT_PATH",
        ),
    ],
)
def test_ray_still_calls_what_is_patched(module, function, uses):
    found = import_module(module)
    for name in function.split("."):
        found = getattr(found, name)
    assert uses in inspect.getsource(found)


def test_the_agents_still_announce_their_ports_as_their_stand_ins_do():
    import ray
    from ray import _raylet

    names = {value for name, value in vars(_raylet).items() if name.endswith("_PORT_NAME")}
    assert names == {*idle_agents.UNUSED_PORTS, idle_agents.RUNTIME_ENV_PORT, "gcs_server_port"}
    assert _raylet.get_port_filename("ab" * 28, "name") == "name_" + "ab" * 28
    agent = Path(ray.__file__).parent / "_private" / "runtime_env" / "agent" / "main.py"
    assert "web.run_app(app, sock=sock, loop=loop)" in agent.read_text()
