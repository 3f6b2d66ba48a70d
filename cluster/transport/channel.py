"""Typed messages over one TCP connection, between processes of one application.

A step's tokens cost one `send` system call, made by the engine's own thread, where a Ray call
would cost a millisecond of CPU. The connection also orders the messages, and its closing tells
each end at once that the other has died.
"""

import asyncio
import logging
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from shoal.cluster.transport.connections import WOULD_BLOCK, Endpoint, dial

logger = logging.getLogger(__name__)

FRAME_HEADER = struct.Struct("!I")
_READ_BYTES = 2**16  # more than a TLS record, so that no bytes wait unseen in the library
_MAX_BACKLOG_BYTES = 2**29


class Channel:
    """One end of a connection. `send` is safe from any thread; the rest belongs to the loop."""

    def __init__(self, connection: socket.socket) -> None:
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
        return cls(await dial(endpoint, b"c"))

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
        frame = framed(message)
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
        except WOULD_BLOCK:
            return 0
        except OSError:
            self._hang_up()
            return len(data)

    def _hang_up(self) -> None:
        """Make the reader see the end, so that `close` runs on the loop."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # TLS's own would go plain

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
            with self._lock:  # TLS cannot read while another thread writes
                data = self._socket.recv(_READ_BYTES)
        except WOULD_BLOCK:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            return
        inbox = self._inbox
        inbox += data
        try:
            while len(inbox) >= FRAME_HEADER.size and not self.closed.is_set():
                end = FRAME_HEADER.size + FRAME_HEADER.unpack_from(inbox)[0]
                if len(inbox) < end:
                    break
                message = decoder.decode(inbox[FRAME_HEADER.size : end])
                del inbox[:end]
                on_message(message)
        except Exception:
            logger.exception("closing a channel whose message could not be handled")
            self.close()


def framed(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return FRAME_HEADER.pack(len(body)) + body
