"""Runs the calls that wait for Ray's head, which block for as long as it is away."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

THREADS = 3
# Not the event loop's own pool, which also writes long replies.
_POOL = ThreadPoolExecutor(THREADS, "shoal-head")


def ask_head(call: Callable[[], T]) -> asyncio.Future[T]:
    """A call that is cancelled before its turn is never made."""
    return asyncio.get_running_loop().run_in_executor(_POOL, call)
