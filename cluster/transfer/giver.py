"""Gives other replicas pages from any tier, and computes the prompts that they send."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TypeVar

from shoal.cluster.background import Chores
from shoal.cluster.transfer import messages
from shoal.cluster.transfer.visits import DeskVisits
from shoal.cluster.transport import wire
from shoal.cluster.transport.line import BulkLine
from shoal.engine.errors import ShoalError
from shoal.engine.messages import Delta, Event

T = TypeVar("T")
# Runs a request for as long as it is entered. The future gets its first event.
RunPrompt = Callable[[wire.Submit], AbstractContextManager[asyncio.Future[Event]]]

logger = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 4
_LOOK_S = 0.1  # between two looks at how far a prompt has come


class PageGiver:
    def __init__(self, counts: defaultdict[str, float], run_prompt: RunPrompt) -> None:
        self.lines = Chores()
        self._counts, self._run_prompt = counts, run_prompt
        self._room = asyncio.Semaphore(_BATCHES_AT_ONCE)

    def serve(self, line: BulkLine, visits: DeskVisits) -> None:
        self.lines.start(self._answer(line, visits))

    async def _answer(self, line: BulkLine, visits: DeskVisits) -> None:
        with closing(line):
            try:
                async with asyncio.timeout(messages.SILENCE_S):
                    question = await line.receive(messages.Question)
                if question.key != visits.desk.key:
                    await _say(line, messages.PageOffer([]))
                elif isinstance(question, messages.AskPrefix):
                    await self._give_prefix(line, visits, question)
                else:
                    names = await _meanwhile(line, visits.hottest(question.most_bytes))
                    await self._offer(line, visits, messages.PageOffer(names))
            except (OSError, ShoalError) as error:  # the taker has left, or will count the fault
                logger.debug("a transfer of KV ended early: %r", error)

    async def _give_prefix(
        self, line: BulkLine, visits: DeskVisits, asked: messages.AskPrefix
    ) -> None:
        start, is_last = asked.start, False
        with self._run_prompt(asked.compute) if asked.compute else nullcontext() as outcome:
            while not is_last:
                if outcome:
                    await asyncio.wait([outcome], timeout=_LOOK_S)
                is_last = outcome is None or outcome.done()
                length, names = await _meanwhile(line, visits.offer(asked.hashes, start))
                offer = messages.PageOffer(names if length > start else [], length, is_last)
                if is_last and outcome and isinstance(first := outcome.result(), Delta):
                    offer.cached_tokens = first.cached_tokens
                # A prefill replica has no stream to delay, and must not outrun its own sending.
                with visits.desk.urgently() if outcome and offer.names else nullcontext():
                    await self._offer(line, visits, offer)
                start = max(start, length)

    async def _offer(self, line: BulkLine, visits: DeskVisits, offer: messages.PageOffer) -> None:
        await _say(line, offer)
        if not offer.names:
            return
        async with asyncio.timeout(messages.FETCH_LIMIT_S):
            wanted = set((await line.receive(messages.PagesWanted)).names)
            batches = visits.desk.export([name for name in offer.names if name in wanted])
            while wanted:
                await _meanwhile(line, self._room.acquire(), undo=self._room.release)
                try:
                    if (pages := await _meanwhile(line, visits.next_batch(batches))) is None:
                        break
                    names = [page.name for page in pages]
                    batch = messages.PageBatch(names, messages.checksum_of(pages))
                    async with asyncio.timeout(messages.SILENCE_S):
                        await line.send(batch, [page.data for page in pages])
                finally:
                    self._room.release()
                self._counts["sent_bytes"] += visits.desk.size_of(names)
                wanted.difference_update(names)
        await _say(line, messages.AllSent())


async def _say(
    line: BulkLine, message: messages.PageOffer | messages.AllSent | messages.StillThere
) -> None:
    async with asyncio.timeout(messages.SILENCE_S):
        await line.send(message)


async def _meanwhile(
    line: BulkLine, work: Awaitable[T], undo: Callable[[], None] = lambda: None
) -> T:
    """Await `work`, and let the taker tell a long step from a frozen replica."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=messages.HEARTBEAT_S))[0]:
            await _say(line, messages.StillThere())
    except BaseException:
        if not task.cancel() and task.exception() is None:
            undo()
        raise
    return task.result()
