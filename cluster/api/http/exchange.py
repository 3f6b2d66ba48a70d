"""One HTTP request and its reply, over ASGI."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import msgspec
from starlette.datastructures import Headers, QueryParams
from starlette.types import Receive, Scope, Send

from shoal.cluster.api.limits import check_body_size
from shoal.cluster.api.settings import Limits
from shoal.cluster.api.telemetry.record import Record
from shoal.engine.errors import Cancelled, InvalidRequest, ShoalError

_SILENCE_S = 60  # that a body may pause for
_BODY_S = 600  # that it may take in all
_PIECE = 2**18
_NO_HEADERS: Mapping[str, str] = {}


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, record: Record) -> None:
        self.headers = Headers(scope=scope)
        self.record = record
        self._query = scope.get("query_string", b"")
        self.body = b""
        self.argument = ""  # the variable part of the path
        self.id_headers = {"x-request-id"}
        self.failure_events: Callable[[ShoalError], bytes] | None = None  # set once it streams
        self._receive = receive
        self._send = send
        self._ended = False

    @property
    def streaming(self) -> bool:
        return self.failure_events is not None

    def query(self, name: str) -> str | None:
        return QueryParams(self._query).get(name)

    def asks_for(self, flag: str) -> bool:
        return self.query(flag) == "true"

    async def read_body(self, limits: Limits) -> None:
        declared = self.headers.get("content-length", "")
        if declared.isdecimal():
            check_body_size(int(declared), limits)
        parts, size, more = [], 0, True
        deadline = time.monotonic() + _BODY_S
        while more:
            left_s = deadline - time.monotonic()
            try:
                async with asyncio.timeout(min(_SILENCE_S, left_s)):
                    message = await self._receive()
            except TimeoutError:
                if left_s < _SILENCE_S:
                    raise InvalidRequest(f"the body took over {_BODY_S} s to arrive") from None
                raise InvalidRequest(f"the body stopped arriving for {_SILENCE_S} s") from None
            if message["type"] == "http.disconnect":
                raise Cancelled("the client went away")
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            check_body_size(size, limits)
            more = message.get("more_body", False)
        self.body = b"".join(parts).removeprefix(b"\xef\xbb\xbf")

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work`, and cancel it if the client hangs up, streaming or not."""
        worker, watcher = asyncio.create_task(work), asyncio.create_task(self._hang_up())
        try:
            await asyncio.wait((worker, watcher), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watcher.cancel()
            # Servers also report a reply that is complete as a hang-up.
            if not self._ended:
                worker.cancel()
            await asyncio.wait((worker,))
        if worker.cancelled():
            raise Cancelled("the client went away")
        worker.result()

    async def reply_json(
        self, data: object, status: int = 200, headers: Mapping[str, str] = _NO_HEADERS
    ) -> None:
        await self.reply(msgspec.json.encode(data), status, headers)

    async def reply(
        self, body: bytes, status: int = 200, headers: Mapping[str, str] = _NO_HEADERS
    ) -> None:
        usual = {"content-type": "application/json", "content-length": str(len(body))}
        await self._start(status, {**usual, **headers})
        last = max(len(body) - 1, 0) // _PIECE * _PIECE
        for start in range(0, last, _PIECE):  # so that a reply which is not read stays counted
            await self.write(body[start : start + _PIECE])
        await self.end(body[last:])

    async def start_events(self, failure_events: Callable[[ShoalError], bytes]) -> None:
        """The status is sent now, so an error can then only be told as `failure_events`."""
        self.failure_events = failure_events
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # tells nginx to relay
        await self._start(200, {"content-type": "text/event-stream; charset=utf-8", **headers})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes) -> None:
        self._ended = True
        await self._send({"type": "http.response.body", "body": data})

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        pairs = [*headers.items(), *((name, self.record.request_id) for name in self.id_headers)]
        raw = [(name.encode(), value.encode()) for name, value in pairs]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def _hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
