"""What the embedded Ray runs to start a worker: it asks the fork server for one, and ends.

It takes the place of Ray's `setup_worker.py`, and imports only the standard library.
"""

import json
import os
import socket
import sys

ADDRESS_VARIABLE = "_SHOAL_FORK_SERVER"

_RUNTIME_ENV = "--serialized-runtime-env-context="
_FOR_SETUP = (_RUNTIME_ENV, "--language=")


def _start_worker(command: list[str]) -> None:
    if any(word.startswith(_RUNTIME_ENV) and word != _RUNTIME_ENV + "{}" for word in command):
        # Its variables or packages must be in place before any import.
        setup = os.path.join(os.path.dirname(command[0]), "setup_worker.py")
        os.execv(sys.executable, [sys.executable, setup, *command])
    command = [word for word in command if not word.startswith(_FOR_SETUP)]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[ADDRESS_VARIABLE])
        connection.sendall(json.dumps([command, dict(os.environ)]).encode() + b"\n")
        connection.recv(1)  # it closes once the worker exists


if __name__ == "__main__":
    _start_worker(sys.argv[1:])
