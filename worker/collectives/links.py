"""Local sockets between rank 0 and each other rank on its host.

They carry the plans, hand over shared memory that has no name and so cannot be left behind, and
hang up the moment that a process dies.
"""

import os
import secrets
import select
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shoal.worker.collectives.interface import RankLost

_NUMBER = struct.Struct("<Q")
_POLL_S = 0.1


class Link:
    """One end of a connection. `peer` is the rank at the other."""

    def __init__(self, connection: socket.socket, peer: int) -> None:
        self._socket, self.peer = connection, peer

    @classmethod
    def connect(cls, address: str, rank: int, timeout_s: float) -> tuple["Link", int]:
        """Reach rank 0, and return the link and the descriptor that rank 0 shares."""
        link = cls(socket.socket(socket.AF_UNIX), peer=0)
        with link._within(timeout_s):
            link._socket.connect(_bindable(address))
            link._socket.sendall(_NUMBER.pack(rank))
            _, descriptors, _, _ = socket.recv_fds(link._socket, 1, 1)
            if not descriptors:
                raise EOFError
        return link, descriptors[0]

    def send(self, message: bytes, timeout_s: float) -> None:
        with self._within(timeout_s):
            self._socket.sendall(_NUMBER.pack(len(message)) + message)

    def receive(self, timeout_s: float | None = None) -> bytes:
        with self._within(timeout_s):
            return _read(self._socket, _read_number(self._socket))

    def write_some(self, data: memoryview) -> int:
        """As many bytes as go without a wait. This, `write` and `read_into` send no lengths."""
        with self._within(0), suppress(BlockingIOError):
            return self._socket.send(data)
        return 0

    def write(self, data: bytes, timeout_s: float) -> None:
        with self._within(timeout_s):
            self._socket.sendall(data)

    def read_into(self, room: memoryview, timeout_s: float) -> None:
        with self._within(timeout_s):
            while room:
                if not (count := self._socket.recv_into(room)):
                    raise EOFError
                room = room[count:]

    def has_room(self) -> bool:
        """Whether a short `send` would end at once."""
        return self._is(select.POLLOUT)

    def check(self) -> None:
        if self._is(getattr(select, "POLLRDHUP", select.POLLHUP)):  # TCP's too
            raise RankLost(f"rank {self.peer} is gone")

    def fileno(self) -> int:
        return self._socket.fileno()

    def hang_up(self) -> None:
        """Wake whoever waits at either end. The descriptor stays valid until `close`."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _is(self, state: int) -> bool:
        poller = select.poll()
        poller.register(self._socket, state)
        return bool(poller.poll(0))

    @contextmanager
    def _within(self, timeout_s: float | None) -> Iterator[None]:
        try:
            self._socket.settimeout(timeout_s)
            yield
        except TimeoutError:
            raise RankLost(f"rank {self.peer} did not answer within {timeout_s:g} s") from None
        except (OSError, EOFError):
            raise RankLost(f"rank {self.peer} is gone") from None


class UnixListener:
    """Where the other ranks find rank 0. Only processes of the same user get in."""

    def __init__(self) -> None:
        self._folder = None if sys.platform == "linux" else tempfile.TemporaryDirectory()
        self.address = (
            f"{self._folder.name}/ranks" if self._folder else f"@shoal-{secrets.token_hex(16)}"
        )
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(_bindable(self.address))
        self._socket.listen()
        self._socket.settimeout(_POLL_S)

    def accept(
        self, size: int, descriptor: int, timeout_s: float, check: Callable[[], object]
    ) -> list[Link]:
        """Give `descriptor` to ranks 1 to `size - 1`, and return their links in rank order."""
        missing, links, deadline = set(range(1, size)), [], time.monotonic() + timeout_s
        while missing:
            check()
            if time.monotonic() > deadline:
                raise RankLost(f"rank {min(missing)} did not join within {timeout_s:g} s")
            with suppress(TimeoutError, EOFError, ConnectionError):
                connection, _ = self._socket.accept()
                connection.settimeout(max(_POLL_S, deadline - time.monotonic()))
                if _is_same_user(connection) and (rank := _read_number(connection)) in missing:
                    socket.send_fds(connection, [b"\0"], [descriptor])
                    links.append(Link(connection, rank))
                    missing.remove(rank)
                else:
                    connection.close()
        return sorted(links, key=lambda link: link.peer)

    def close(self) -> None:
        self._socket.close()
        if self._folder:
            self._folder.cleanup()


def _bindable(address: str) -> str:
    return "\0" + address[1:] if address.startswith("@") else address


def _is_same_user(connection: socket.socket) -> bool:
    if sys.platform != "linux":
        return True  # the socket lies in a private folder
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def _read_number(connection: socket.socket) -> int:
    return int(_NUMBER.unpack(_read(connection, _NUMBER.size))[0])


def _read(connection: socket.socket, count: int) -> bytes:
    pieces = []
    while count:
        pieces.append(connection.recv(count, socket.MSG_WAITALL))
        if not pieces[-1]:
            raise EOFError
        count -= len(pieces[-1])
    return b"".join(pieces)
