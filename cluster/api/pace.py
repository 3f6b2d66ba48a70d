"""Bounds what a stream can leave in Serve's proxy, which reads far ahead of its client."""

import asyncio

from shoal.engine.errors import InvalidRequest

_FREE_MESSAGES = 1024
_SLOWING_S = 5e-5  # for each further message, so that their count grows with the root of the time


class Pace:
    """With no `max_bytes` the client is at the other end, and its own reading sets the pace."""

    def __init__(self, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes
        self._bytes = self._messages = 0

    async def after(self, size: int) -> None:
        """A message costs the proxy 3 KB however small it is, so late ones carry more tokens."""
        if self._max_bytes is None:
            return
        self._bytes, self._messages = self._bytes + size, self._messages + 1
        if self._bytes > self._max_bytes:
            raise InvalidRequest(
                f"stream: it is over the limit of {self._max_bytes} bytes behind Serve's proxy "
                "(limits.max_proxied_stream_size)"
            )
        if self._messages > _FREE_MESSAGES:
            await asyncio.sleep((self._messages - _FREE_MESSAGES) * _SLOWING_S)
