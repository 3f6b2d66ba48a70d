"""Keeps one tenant from filling the queue of a pool of threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class SharedThreads:
    """Each tenant's work starts in order, with at most `each` items running or in the queue."""

    def __init__(self, name: str, threads: int, each: int) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._each = each
        self._places: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        async with self._places.setdefault(tenant, asyncio.Semaphore(self._each)):
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)
