"""A router that does as it is told, a link that fails, and an engine that can be held."""

import asyncio
import random
import threading
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from shoal.cluster.routing.messages import ChosenReplica
from tests.cluster.rig import read, request

PROMPT = random.Random(0).choices(range(3, 259), k=101)


class ToldRouter:
    target = source = None

    async def place(self, requests):
        return [
            ChosenReplica(
                self.target if self.target in each.candidates else each.candidates[0],
                0,
                self.source,
            )
            for each in requests
        ]

    def release(self, booking_ids):
        pass

    def forget(self, replica_id):
        pass


def asking(**options):
    return request(prompt=PROMPT, **{"logprobs": 0, "ignore_eos": True} | options)


def bits(deltas):
    """Tokens and their log-probabilities, by choice."""
    choices = {}
    for delta in deltas:
        scores = [each.logprob for each in delta.logprobs or ()]
        choices.setdefault(delta.choice, []).extend(zip(delta.token_ids, scores, strict=True))
    return choices


async def ask(rig, asked, target, source=None):
    """The answer's bits, its cached tokens, and its stays."""
    rig.router.target, rig.router.source = target, source
    opened = await rig.gateway.submit([asked])
    deltas = await read(opened)
    return bits(deltas), deltas[0].cached_tokens, list(opened.history)


class Steps:
    """Counts the tokens that an engine computes. With `gate` clear, its steps crawl."""

    crawl_s = 0.15

    def __init__(self, engine):
        self.tokens, self.gate, run = 0, threading.Event(), engine.ranks.run
        self.gate.set()

        def counted(plan, *rest):
            self.tokens += len(plan.token_ids)
            self.gate.wait(self.crawl_s)
            return run(plan, *rest)

        engine.ranks.run = counted


class FaultyLink:
    """Passes on what a replica sends, up to byte `at`. There it cuts, flips a bit or freezes."""

    fault, at = None, 0

    def __init__(self):
        self.seen = bytearray()

    @asynccontextmanager
    async def before(self, link):
        real, tasks = link.member, set()

        async def relay(reader, writer):
            tasks.add(asyncio.current_task())
            back, forth = await asyncio.open_connection(real.endpoint.host, real.endpoint.port)
            tasks.add(asyncio.create_task(self._pass_on(reader, forth, None)))
            self.seen.clear()
            await self._pass_on(back, writer, self.fault or "none")

        async with await asyncio.start_server(relay, "127.0.0.1") as server:
            endpoint = replace(real.endpoint, port=server.sockets[0].getsockname()[1])
            link.member = replace(real, endpoint=endpoint)
            try:
                yield self
            finally:
                link.member = real
                for task in tasks:
                    task.cancel()

    async def _pass_on(self, reader, writer, fault):
        with suppress(OSError, asyncio.CancelledError):
            while data := bytearray(await reader.read(2**16)):
                place = self.at - len(self.seen)
                self.seen += data if fault else b""
                if fault in ("cut", "freeze") and place < len(data):
                    writer.write(data[:place])
                    await asyncio.sleep(600 * (fault == "freeze"))
                    break
                if fault == "flip" and 0 <= place < len(data):
                    data[place] ^= 0x10
                writer.write(data)
        writer.close()
