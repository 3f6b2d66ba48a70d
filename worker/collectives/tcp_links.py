"""TCP connections from rank 0 to every other rank. They carry plans and show who is alive.

gloo could carry the plans too, but it cannot say that a peer has died until it is used, and
another thread cannot wake a rank that waits in it.
"""

import hmac
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

_HELLO = struct.Struct("!16sI")  # the group's secret, then a rank
_LENGTH = struct.Struct("!Q")
_HELLO_TIMEOUT_S = 2.0


def listen(host: str) -> socket.socket:
    """Listen on a free port of one address."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)


class Link:
    """Whole messages, between two ranks. A failure is an `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that loses power closes nothing, so probe it: 10 s idle, then 4 tries 5 s apart.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in ("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.local_host: str = connection.getsockname()[0]

    @classmethod
    def connect(cls, host: str, port: int, secret: bytes, rank: int, timeout_s: float) -> "Link":
        connection = socket.create_connection((host, port), timeout_s)
        connection.sendall(_HELLO.pack(secret, rank))
        return cls(connection)

    def send(self, message: bytes, timeout_s: float) -> None:
        self._socket.settimeout(timeout_s)
        self._socket.sendall(_LENGTH.pack(len(message)) + message)

    def receive(self, timeout_s: float | None) -> bytes:
        self._socket.settimeout(timeout_s)
        (length,) = _LENGTH.unpack(_read(self._socket, _LENGTH.size))
        return _read(self._socket, length)

    def is_broken(self) -> bool:
        """Whether the other end has gone. It never waits, and reads nothing."""
        poller = select.poll()
        poller.register(self._socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poller.poll(0))

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
        self._socket.close()


class Lobby:
    """Where rank 0 waits for the others. Only those who know its secret get in."""

    def __init__(self, host: str) -> None:
        self._listener = listen(host)
        self._listener.settimeout(0.1)
        self.port: int = self._listener.getsockname()[1]
        self.secret = secrets.token_bytes(16)

    def admit(self, size: int, timeout_s: float, check: Callable[[], None]) -> dict[int, Link]:
        """A link to each of ranks 1 to size - 1. `check` is called often, and may raise."""
        links: dict[int, Link] = {}
        deadline = time.monotonic() + timeout_s
        try:
            while missing := set(range(1, size)) - links.keys():
                check()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"rank {min(missing)} did not join in {timeout_s:g} s")
                with suppress(TimeoutError):
                    connection, _ = self._listener.accept()
                    if (rank := self._identify(connection)) in missing:
                        links[rank] = Link(connection)
                    else:
                        connection.close()
        except BaseException:
            for link in links.values():
                link.close()
            raise
        finally:
            self.close()
        return links

    def _identify(self, connection: socket.socket) -> int:
        connection.settimeout(_HELLO_TIMEOUT_S)
        try:
            secret, rank = _HELLO.unpack(_read(connection, _HELLO.size))
        except OSError:
            return -1
        return int(rank) if hmac.compare_digest(secret, self.secret) else -1

    def close(self) -> None:
        self._listener.close()


def _read(connection: socket.socket, count: int) -> bytes:
    buffer = bytearray(count)
    rest = memoryview(buffer)
    while rest:
        received = connection.recv_into(rest)
        if not received:
            raise ConnectionError("the connection was closed")
        rest = rest[received:]
    return bytes(buffer)
