"""An engine's `PageDesk`, for an event loop. Each call waits for the end of a step."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from shoal.engine.inputs import BlockHash
from shoal.engine.tiers.desk import PageDesk
from shoal.engine.tiers.pages import Page, PageName

T = TypeVar("T")

# Apart, so that the many prompts which only wait cannot hold up the few whose pages move.
_LOOKING = ThreadPoolExecutor(32, "shoal-look")
_COPYING = ThreadPoolExecutor(8, "shoal-copy")


class DeskVisits:
    def __init__(self, desk: PageDesk) -> None:
        self.desk = desk

    async def reach(self, hashes: Sequence[BlockHash]) -> int:
        return await _on(_LOOKING, self.desk.reach, hashes)

    async def offer(self, hashes: Sequence[BlockHash], start: int) -> tuple[int, list[PageName]]:
        return await _on(_LOOKING, self.desk.offer, hashes, start)

    async def hottest(self, most_bytes: int) -> list[PageName]:
        return await _on(_LOOKING, self.desk.hottest, most_bytes)

    async def lacking(self, names: Sequence[PageName]) -> list[PageName]:
        return await _on(_COPYING, self.desk.lacking, names)

    async def next_batch(self, batches: Iterator[list[Page]]) -> list[Page] | None:
        return await _on(_COPYING, lambda: next(batches, None))

    async def accept(self, pages: Sequence[Page], *, gently: bool) -> None:
        await _on(_COPYING, lambda: self.desk.accept(pages, gently=gently))


async def _on(threads: ThreadPoolExecutor, call: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, call, *arguments)
