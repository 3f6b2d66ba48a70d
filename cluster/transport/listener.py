"""One port, for the channels and the bulk lines of those who know its secret."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress

from shoal.cluster.background import Chores
from shoal.cluster.transport.channel import Channel
from shoal.cluster.transport.connections import SECRET_BYTES, Endpoint, address_family, pick_up
from shoal.cluster.transport.line import BulkLine


class Listener:
    def __init__(
        self,
        host: str,
        on_channel: Callable[[Channel], None],
        on_line: Callable[[BulkLine], None] = BulkLine.close,
    ) -> None:
        self._socket = socket.create_server((host, 0), family=address_family(host), backlog=1024)
        self._socket.setblocking(False)
        self._on_channel, self._on_line = on_channel, on_line
        self._handshakes = Chores()
        port = self._socket.getsockname()[1]
        self.endpoint = Endpoint(host, port, secrets.token_bytes(SECRET_BYTES))
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept)

    def close(self) -> None:
        """Take no more connections. Those already made stay open."""
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            self._handshakes.start(self._admit(self._socket.accept()[0]))

    async def _admit(self, connection: socket.socket) -> None:
        try:
            connection, purpose = await pick_up(connection, self.endpoint.secret)
        except OSError:
            return
        if purpose == BulkLine.PURPOSE:
            self._on_line(BulkLine(connection))
        else:
            self._on_channel(Channel(connection))
