"""Typed messages over one TCP connection, between processes of one application.

A step's tokens cost one `send` system call, made by the engine's own thread, where a Ray call
would cost a millisecond of CPU. The connection also orders the messages, and its closing tells
each end at once that the other has died.
"""

import asyncio
import hmac
import logging
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("!I")
_SECRET_BYTES = 32
_HANDSHAKE_S = 10.0
_READ_BYTES = 2**16
_MAX_BACKLOG_BYTES = 2**29


class Endpoint(msgspec.Struct, frozen=True):
    """Where to connect. It travels only through Ray, so knowing the secret proves membership."""

    host: str
    port: int
    secret: bytes


class Channel:
    """One end of a connection. `send` is safe from any thread; the rest belongs to the loop."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._inbox = bytearray()
        self._backlog = bytearray()
        self._lock = threading.Lock()
        self._on_close: Callable[[], None] = lambda: None
        self.closed = asyncio.Event()

    @classmethod
    async def connect(cls, endpoint: Endpoint) -> "Channel":
        """Raises `OSError`, which includes a time-out."""
        loop = asyncio.get_running_loop()
        connection = socket.socket(address_family(endpoint.host))
        connection.setblocking(False)
        try:
            async with asyncio.timeout(_HANDSHAKE_S):
                await loop.sock_connect(connection, (endpoint.host, endpoint.port))
                await loop.sock_sendall(connection, endpoint.secret)
            return cls(connection)
        except BaseException:
            connection.close()
            raise

    def receive(
        self, kinds: Any, on_message: Callable[[Any], None], on_close: Callable[[], None]
    ) -> None:
        """Start to deliver messages of the union type `kinds`. `on_close` is called once."""
        self._on_close = on_close
        decoder = msgspec.msgpack.Decoder(kinds)
        self._loop.add_reader(self._socket.fileno(), self._read, decoder, on_message)

    @property
    def backlog_bytes(self) -> int:
        return len(self._backlog)

    def send(self, message: msgspec.Struct) -> None:
        """Never blocks. A peer that is gone, or hopelessly far behind, loses its connection."""
        body = msgspec.msgpack.encode(message)
        frame = _HEADER.pack(len(body)) + body
        with self._lock:
            if self.closed.is_set():
                return
            if len(self._backlog) > _MAX_BACKLOG_BYTES:
                self._hang_up()
            elif self._backlog:
                self._backlog += frame
            elif (sent := self._write(frame)) < len(frame):
                self._backlog += frame[sent:]
                self._loop.call_soon_threadsafe(self._flush)

    def close(self) -> None:
        with self._lock:
            if self.closed.is_set():
                return
            self.closed.set()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
        self._on_close()

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            self._hang_up()
            return len(data)

    def _hang_up(self) -> None:
        """Make the reader see the end, so that `close` runs on the loop."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _flush(self) -> None:
        with self._lock:
            if self.closed.is_set():
                return
            del self._backlog[: self._write(self._backlog)]
            if self._backlog:
                self._loop.add_writer(self._socket.fileno(), self._flush)
            else:
                self._loop.remove_writer(self._socket.fileno())

    def _read(
        self, decoder: msgspec.msgpack.Decoder[Any], on_message: Callable[[Any], None]
    ) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            return
        inbox = self._inbox
        inbox += data
        try:
            while len(inbox) >= _HEADER.size and not self.closed.is_set():
                end = _HEADER.size + _HEADER.unpack_from(inbox)[0]
                if len(inbox) < end:
                    break
                message = decoder.decode(inbox[_HEADER.size : end])
                del inbox[:end]
                on_message(message)
        except Exception:
            logger.exception("closing a channel whose message could not be handled")
            self.close()


class Listener:
    """Hands `on_channel` each connection that opens with the endpoint's secret."""

    def __init__(self, host: str, on_channel: Callable[[Channel], None]) -> None:
        self._socket = socket.create_server((host, 0), family=address_family(host))
        self._socket.setblocking(False)
        self._on_channel = on_channel
        self._handshakes: set[asyncio.Task[None]] = set()
        port = self._socket.getsockname()[1]
        self.endpoint = Endpoint(host, port, secrets.token_bytes(_SECRET_BYTES))
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept)

    def close(self) -> None:
        """Take no more connections. Those already made stay open."""
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            connection, _ = self._socket.accept()
            connection.setblocking(False)
            task = asyncio.create_task(self._admit(connection))
            self._handshakes.add(task)
            task.add_done_callback(self._handshakes.discard)

    async def _admit(self, connection: socket.socket) -> None:
        loop, secret = asyncio.get_running_loop(), b""
        with suppress(OSError):
            async with asyncio.timeout(_HANDSHAKE_S):
                while len(secret) < _SECRET_BYTES and (
                    part := await loop.sock_recv(connection, _SECRET_BYTES - len(secret))
                ):
                    secret += part
        if hmac.compare_digest(secret, self.endpoint.secret):
            self._on_channel(Channel(connection))
        else:
            connection.close()


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
