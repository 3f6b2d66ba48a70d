"""Brings pages from other replicas into this one's cache. No fault of a transfer is raised.

A request then finds them as it would any cached prefix, and computes whatever has not come.
"""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from shoal.cluster.transfer import messages
from shoal.cluster.transfer.prefill import prompt_alone
from shoal.cluster.transfer.visits import DeskVisits
from shoal.cluster.transport import wire
from shoal.cluster.transport.connections import Endpoint
from shoal.cluster.transport.line import BulkLine
from shoal.engine.errors import ShoalError
from shoal.engine.messages import Request
from shoal.engine.tiers.pages import Page, PageName

logger = logging.getLogger(__name__)

AVOID_S = 5.0  # after a fault, so that a cut link delays a few requests and not all


@dataclass(slots=True)
class Haul:
    """What has come for one request."""

    tokens: int = 0
    size: int = 0  # in bytes
    # With a prefill replica: the tokens that neither replica had to compute.
    cached_tokens: int | None = None


class PageTaker:
    def __init__(self, visits: DeskVisits, counts: defaultdict[str, float]) -> None:
        self._visits, self._desk, self._counts = visits, visits.desk, counts
        self._failed_at: dict[Endpoint, float] = {}
        # One offer of each replica at a time, so that a prefix which many share comes once.
        self._turns: WeakValueDictionary[Endpoint, asyncio.Lock] = WeakValueDictionary()

    async def fetch(self, order: wire.FetchOrder, request: Request | None = None) -> Haul:
        """An order that names a prefill replica needs its `request`."""
        haul = Haul()
        for index, hashes in enumerate(order.prefixes):
            try:
                start = await self._visits.reach(hashes)
            except ShoalError:  # the engine has stopped
                break
            if start == len(hashes):
                continue
            question = messages.AskPrefix(self._desk.key, hashes, start)
            if order.prefiller and request and index == 0:
                own = wire.FetchOrder([hashes], order.source) if order.source else None
                question.compute = wire.Submit.of(prompt_alone(request), own)
                await self._ask(order.prefiller, question, haul)
                haul.cached_tokens = max(haul.cached_tokens or 0, start * self._desk.block_size)
            elif order.source:
                await self._ask(order.source, question, haul)
        self._counts["fetched_tokens"] += haul.tokens
        return haul

    async def warm(self, sources: list[Endpoint], most_bytes: int) -> None:
        haul = Haul()
        for index, source in enumerate(sources):
            share = (most_bytes - haul.size) // (len(sources) - index)
            await self._ask(source, messages.AskHottest(self._desk.key, share), haul)
        self._counts["warmed_bytes"] += haul.size

    async def _ask(self, source: Endpoint, question: messages.Question, haul: Haul) -> None:
        since = time.monotonic() - AVOID_S
        self._failed_at = {each: at for each, at in self._failed_at.items() if at > since}
        if source in self._failed_at:
            return
        try:
            async with asyncio.timeout(messages.SILENCE_S):
                line = await BulkLine.connect(source)
            with closing(line):
                async with asyncio.timeout(messages.SILENCE_S):
                    await line.send(question)
                await self._take_offers(source, line, question, haul)
        except (OSError, ShoalError) as error:
            logger.info("KV from %s:%d did not come: %r", source.host, source.port, error)
            self._counts["failed_fetches"] += 1
            self._failed_at[source] = time.monotonic()

    async def _take_offers(
        self, source: Endpoint, line: BulkLine, question: messages.Question, haul: Haul
    ) -> None:
        is_prefix = isinstance(question, messages.AskPrefix)
        reached = question.start if isinstance(question, messages.AskPrefix) else 0
        while True:
            offer: messages.PageOffer = await _next(line, messages.PageOffer)
            if offer.names:
                gain = offer.length - reached
                self._check(offer.names)
                async with (
                    asyncio.timeout(messages.FETCH_LIMIT_S),
                    self._turns.setdefault(source, asyncio.Lock()),
                ):
                    wanted = await self._visits.lacking(offer.names)
                    # The pages of a later offer are of no use without those of an earlier one.
                    if is_prefix and offer.is_last and not self._desk.is_worth(wanted, gain):
                        wanted = []
                    if await self._take(line, wanted, haul, gently=not offer.is_last) and wanted:
                        haul.tokens += gain * self._desk.block_size
                reached = offer.length
            if offer.cached_tokens is not None:
                haul.cached_tokens = offer.cached_tokens
            if offer.is_last:
                return

    async def _take(
        self, line: BulkLine, wanted: list[PageName], haul: Haul, *, gently: bool
    ) -> bool:
        """Returns whether all of them came. While more is being computed, there is no hurry."""
        missing, began = set(wanted), time.monotonic()
        await line.send(messages.PagesWanted(wanted))
        while isinstance(batch := await _next(line, _BATCH_OR_END), messages.PageBatch):
            if not missing.issuperset(batch.names):
                raise ConnectionError("pages came that were not wanted")
            sizes = self._desk.page_sizes
            async with asyncio.timeout(messages.SILENCE_S):
                pages = [Page(name, await line.read(sizes[name.kind])) for name in batch.names]
            if messages.checksum_of(pages) != batch.checksum:
                raise ConnectionError("pages were damaged on their way")
            await self._visits.accept(pages, gently=gently)
            missing.difference_update(batch.names)
            haul.size += (size := self._desk.size_of(batch.names))
            self._counts["fetched_bytes"] += size
            self._counts["fetch_seconds"] += time.monotonic() - began
            began = time.monotonic()
        return not missing

    def _check(self, names: list[PageName]) -> None:
        if not all(0 <= name.kind < len(self._desk.page_sizes) for name in names):
            raise ConnectionError("a page is of no kind that this model has")


_BATCH_OR_END = messages.PageBatch | messages.AllSent


async def _next(line: BulkLine, kinds: Any) -> Any:
    while True:
        async with asyncio.timeout(messages.SILENCE_S):
            message = await line.receive(kinds | messages.StillThere)
        if not isinstance(message, messages.StillThere):
            return message
