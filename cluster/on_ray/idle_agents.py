"""Stands in for the two agents that a node of the embedded Ray starts, and dies without.

Each would import Ray, and on a busy host miss the 15 s in which the node expects its ports.
The dashboard's only gathers what a dashboard would show. The other is seldom called.
"""

import os
import runpy
import select
import signal
import socket
import sys

UNUSED_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
RUNTIME_ENV_PORT = "runtime_env_agent_port"


def _flag(name: str) -> str:
    return next(word for word in sys.argv if word.startswith(f"--{name}=")).partition("=")[2]


def _announce(name: str, port: int) -> None:
    path = os.path.join(_flag("session-dir"), f"{name}_{_flag('node-id')}")
    with open(f"{path}.part", "w") as file:
        file.write(str(port))
    os.rename(f"{path}.part", path)


def _be_dashboard_agent() -> None:
    for name in UNUSED_PORTS:
        _announce(name, -1)
    signal.pause()


def _be_runtime_env_agent() -> None:
    """It turns into the real one at the first call, which waits meanwhile."""
    listener = socket.create_server((_flag("node-ip-address"), 0))
    _announce(RUNTIME_ENV_PORT, listener.getsockname()[1])
    select.select([listener], [], [])
    from aiohttp import web

    run_app = web.run_app
    vars(web)["run_app"] = lambda app, sock, loop: run_app(app, sock=listener, loop=loop)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _component, sys.argv = sys.argv[1], sys.argv[2:]
    _be_dashboard_agent() if _component == "dashboard_agent" else _be_runtime_env_agent()
