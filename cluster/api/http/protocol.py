"""uvicorn's fast HTTP parser, with the bounds and the tolerance that it lacks."""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**16

_UPGRADE = re.compile(rb"\r\nupgrade:[^\r]*", re.IGNORECASE)
_TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
_TOO_MANY = _TIMED_OUT.replace(b"408 Request Timeout", b"503 Too Many Connections")


class HttpProtocol(HttpToolsProtocol):
    """Bounds connections, the size of headers and the wait for them, as all come before any key
    is checked. uvicorn's own timer starts only after a reply, and any byte stops it.

    Also ignores an offer to upgrade, which Java's client makes and which would cost us the body.
    """

    max_connections: int
    _between_requests = True
    _head_bytes = 0
    _reading_head = False
    _head_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()
        if len(self.connections) > self.max_connections:
            others = [each for each in self.connections - {self} if isinstance(each, HttpProtocol)]
            spare = [each for each in others if each._is_idle() or each._is_uploading()]
            oldest = min(spare, key=HttpProtocol._worth, default=self)
            oldest.transport.write(_TOO_MANY if oldest is self else b"")
            oldest.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._between_requests:
            head, gap, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"", head) + gap + body
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._between_requests, self._reading_head = False, True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._reading_head = False
        self._head_timer.cancel()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._between_requests, self._head_bytes = True, 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._await_head()
        super().on_response_complete()

    def _is_idle(self) -> bool:
        is_unsent = self.transport.get_write_buffer_size() > 0
        return not (self._head_timer.cancelled() or self.transport.is_closing() or is_unsent)

    def _is_uploading(self) -> bool:
        return not (self._between_requests or self.transport.is_closing())

    def _worth(self) -> tuple[bool, float]:
        """The longest idle goes first, and then the one whose body has taken longest."""
        return not self._is_idle(), self._head_timer.when()

    def _await_head(self) -> None:
        self._head_timer = self.loop.call_later(self.timeout_keep_alive, self._give_up)

    def _give_up(self) -> None:
        if self._reading_head and not self.transport.is_closing():
            self.transport.write(_TIMED_OUT)
        self.transport.close()
