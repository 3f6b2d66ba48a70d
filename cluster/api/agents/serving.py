"""Reads an agent's request, and sends its reply, whole or as a stream that never falls silent."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from shoal.cluster.api.agents.body import AgentBody
from shoal.cluster.api.agents.reply import BlockReply
from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.service import Service
from shoal.engine.parsing import json_object, validated

B = TypeVar("B", bound=AgentBody)

PING_S = 5.0


def take_agent_body(service: Service, exchange: Exchange, kind: type[B]) -> B:
    fields, exchange.body = json_object(exchange.body, "the body"), b""
    kind.check_size(fields, service.settings.limits)
    return validated(kind, fields, tolerance=service.ignored.tolerance)


async def send_reply(
    service: Service, exchange: Exchange, prepared: Prepared, reply: BlockReply
) -> None:
    if not reply.streams:
        with await service.start(prepared, exchange.record) as answer:
            async for parts in answer:  # not `collect`, which loses the order of text and calls
                reply.take(parts)
            await exchange.reply_json(reply.whole())
        return
    stream, pace = _PingedStream(exchange, reply), service.pace()
    pings = asyncio.create_task(stream.keep_alive())  # also while the call waits for a replica
    try:
        with await service.start(prepared, exchange.record) as answer:
            await stream.send(bytes)
            async for parts in answer:
                if size := await stream.send(reply.take, parts):
                    await pace.after(size)
    finally:
        pings.cancel()
    await exchange.end(b"")


class _PingedStream:
    def __init__(self, exchange: Exchange, reply: BlockReply) -> None:
        self._exchange = exchange
        self._reply = reply
        self._written_at = time.monotonic()
        self._turn = asyncio.Lock()  # so that events leave in the order of their numbers

    async def send(self, make_events: Callable[..., bytes], *args: object) -> int:
        """The first call sends the headers. Returns the size of the events."""
        async with self._turn:
            if not self._exchange.streaming:
                await self._exchange.start_events(self._reply.fail)
            if events := make_events(*args):
                await self._exchange.write(events)
                self._written_at = time.monotonic()
        return len(events)

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(PING_S / 4)
            if time.monotonic() - self._written_at >= PING_S:
                await self.send(self._reply.ping)
