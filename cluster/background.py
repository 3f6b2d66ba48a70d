"""Work that may fail or never return and must hold up nothing else, and ways to wait."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 15, 600


class Chores:
    """Tasks that nobody awaits. The event loop alone would let them be collected."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()


def on_own_thread(work: Callable[[], T]) -> Future[T]:
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


def in_background(work: Callable[[], T]) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`, but the process can exit while the call is stuck."""
    return asyncio.wrap_future(on_own_thread(work))


async def until(
    is_so: Callable[[], object], timeout_s: float = math.inf, *, look_s: float = 0.05
) -> bool:
    """Returns False if the time ran out first."""
    deadline = time.monotonic() + timeout_s
    while not is_so():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(look_s)
    return True


def pause_after(failures: int) -> float:
    """Seconds until a model that could not be loaded is tried again."""
    return float(min(_FIRST_PAUSE_S << min(failures - 1, 16), _LONGEST_PAUSE_S))
