"""uvicorn's fast HTTP parser, with two things that only its slow one has."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**16

_UPGRADE = re.compile(rb"\r\nupgrade:[^\r]*", re.IGNORECASE)


class HttpProtocol(HttpToolsProtocol):
    """Bounds a request's headers, which are buffered before any key is checked. And ignores an
    offer to upgrade, which Java's client makes by default and which would cost us the body."""

    _between_requests = True
    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        if self._between_requests:
            head, gap, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"", head) + gap + body
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._between_requests = False
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._between_requests, self._head_bytes = True, 0
        super().on_message_complete()
