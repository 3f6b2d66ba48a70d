"""Serve's proxy hangs up on a client that pings a silent call, and has no setting for that.

Any message resets its count, so a client that sends the `x-heartbeats` header gets empty ones.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from shoal.cluster.api.rpc.servicer import Context, text_metadata
from shoal.protos import generation_pb2 as pb

_PERIOD_S = 5.0


async def with_heartbeats(
    replies: AsyncGenerator[pb.GenerateResponse], context: Context
) -> AsyncGenerator[pb.GenerateResponse]:
    period_s = _PERIOD_S if "x-heartbeats" in text_metadata(context) else None
    async with aclosing(replies):
        while True:
            upcoming = asyncio.ensure_future(anext(replies, None))
            try:
                while not (await asyncio.wait([upcoming], timeout=period_s))[0]:
                    yield pb.GenerateResponse()
            finally:
                if upcoming.cancel():
                    await asyncio.wait([upcoming])
            if (reply := upcoming.result()) is None:
                return
            yield reply
