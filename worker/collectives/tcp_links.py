"""Links over TCP, for ranks that may be on different hosts.

gloo could carry the plans too, but it cannot say that a peer has died until it is used, and
another thread cannot wake a rank that waits in it.
"""

import hmac
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from shoal.worker.collectives.interface import RankLost
from shoal.worker.collectives.links import Link

_HELLO = struct.Struct("!16sI")  # the group's secret, then a rank
_HELLO_TIMEOUT_S = 2.0
# A host that loses power closes nothing, so it is probed: after 10 s idle, 4 times, 5 s apart.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


def listen(host: str) -> socket.socket:
    """Listen on a free port of one address."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)


class TcpListener:
    """Where rank 0 waits for the others. Only those who know the secret in `address` get in."""

    def __init__(self, host: str) -> None:
        self._listener = listen(host)
        self._listener.settimeout(0.1)
        self._secret = secrets.token_bytes(16)
        self.host, port = self._listener.getsockname()[:2]
        self.address = f"{self._secret.hex()}@{self.host}:{port}"

    def accept(self, size: int, timeout_s: float, check: Callable[[], object]) -> list[Link]:
        """Links to ranks 1 to size - 1, in that order. `check` is called often, and may raise."""
        links: dict[int, Link] = {}
        deadline = time.monotonic() + timeout_s
        with closing(self), ExitStack() as on_failure:
            while missing := set(range(1, size)) - links.keys():
                check()
                if time.monotonic() > deadline:
                    raise RankLost(f"rank {min(missing)} did not join within {timeout_s:g} s")
                with suppress(TimeoutError):
                    connection, _ = self._listener.accept()
                    if (rank := self._identify(connection)) in missing:
                        links[rank] = _link(on_failure.enter_context(connection), rank)
                    else:
                        connection.close()
            on_failure.pop_all()
        return [links[rank] for rank in range(1, size)]

    def close(self) -> None:
        self._listener.close()

    def _identify(self, connection: socket.socket) -> int:
        connection.settimeout(_HELLO_TIMEOUT_S)
        try:
            secret, rank = _HELLO.unpack(connection.recv(_HELLO.size, socket.MSG_WAITALL))
        except (OSError, struct.error):
            return -1
        return int(rank) if hmac.compare_digest(secret, self._secret) else -1


def connect_to_leader(address: str, rank: int, timeout_s: float) -> tuple[Link, str, str]:
    """Reach rank 0. Return the link, and the IP addresses of this end and of rank 0's."""
    secret, _, location = address.partition("@")
    host, _, port = location.rpartition(":")
    try:
        connection = socket.create_connection((host, int(port)), timeout_s)
    except OSError as error:
        raise RankLost(
            f"it cannot reach the rank at {location} ({error}); a firewall may lie between their "
            "nodes"
        ) from None
    connection.sendall(_HELLO.pack(bytes.fromhex(secret), rank))
    return _link(connection, 0), connection.getsockname()[0], host


def _link(connection: socket.socket, peer: int) -> Link:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Link(connection, peer)
