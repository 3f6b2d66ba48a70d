"""A connection for bulk bytes, whose sender waits for its reader. All KV travels over one.

Another transport, such as RDMA, would give these same few methods.
"""

import socket
from collections.abc import Iterable
from typing import Any, Self

import msgspec

from shoal.cluster.transport.channel import FRAME_HEADER, framed
from shoal.cluster.transport.connections import Endpoint, dial, read_exactly, write_all

_MAX_MESSAGE_BYTES = 2**29


class BulkLine:
    """Its calls raise `OSError`, and wait without limit: the caller knows how long is too long."""

    PURPOSE = b"b"

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    @classmethod
    async def connect(cls, endpoint: Endpoint) -> Self:
        return cls(await dial(endpoint, cls.PURPOSE))

    async def send(self, message: msgspec.Struct, data: Iterable[bytes | bytearray] = ()) -> None:
        """The message must tell its reader how much data follows."""
        for part in (framed(message), *data):
            await write_all(self._socket, part)

    async def receive(self, kinds: Any) -> Any:
        (size,) = FRAME_HEADER.unpack(await self.read(FRAME_HEADER.size))
        if size > _MAX_MESSAGE_BYTES:
            raise ConnectionError("a message's length is damaged")
        try:
            return msgspec.msgpack.decode(await self.read(size), type=kinds)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ConnectionError(f"a message is damaged: {error}") from None

    async def read(self, size: int) -> bytearray:
        return await read_exactly(self._socket, size)

    def close(self) -> None:
        self._socket.close()
