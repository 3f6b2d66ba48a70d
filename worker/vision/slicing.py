"""Runs a long computation in slices, so that the engine can step between them.

transformers' code cannot be paused from outside, so it runs on a thread of its own, which takes
turns with the engine's. The two never compute at once, and so share the kernels' threads and the
device's stream.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

Spend = Callable[[int], None]  # hears the multiplications that come next, and may wait for a turn


class _Abandoned(BaseException):
    pass


class _Turns:
    def __init__(self, budget: int) -> None:
        self.is_read = threading.Event()
        self.given, self.returned = threading.Semaphore(0), threading.Semaphore(0)
        self.is_done = self.is_abandoned = False
        self.error: Exception | None = None
        self._budget, self._spent = budget, 0

    def spend(self, cost: int) -> None:
        if self._spent and self._spent + cost > self._budget:
            self.returned.release()
            self._await_turn()
        self._spent += cost

    def abandon(self) -> None:
        self.is_abandoned = True
        self.given.release()

    def run(
        self,
        reading: threading.Lock,
        read: Callable[[], Any],
        compute: Callable[[Any, Spend], None],
    ) -> None:
        try:
            with reading:
                inputs = None if self.is_abandoned else read()
            self.is_read.set()
            self._await_turn()
            compute(inputs, self.spend)
        except _Abandoned:
            pass
        except Exception as error:
            self.error = error
        self.is_done = True
        self.is_read.set()
        self.returned.release()

    def _await_turn(self) -> None:
        self.given.acquire()
        self._spent = 0
        if self.is_abandoned:
            raise _Abandoned


class SlicedWork:
    """An `ImageWork`. `read` runs at once, beside the steps, but only one that holds `reading`.

    `compute` then takes its result, in slices of about `budget` multiplications.
    """

    def __init__(
        self,
        reading: threading.Lock,
        read: Callable[[], Any],
        compute: Callable[[Any, Spend], None],
        budget: int,
    ) -> None:
        self._turns = turns = _Turns(budget)
        self._abandon = weakref.finalize(self, turns.abandon)
        self._abandon.atexit = False  # the engine may still be taking turns with it
        arguments = (reading, read, compute)
        self._thread = threading.Thread(None, turns.run, "shoal-image", arguments, daemon=True)
        self._thread.start()

    def advance(self, wait_s: float) -> bool:
        turns = self._turns
        if not turns.is_read.wait(wait_s):
            return False
        turns.given.release()
        turns.returned.acquire()
        if turns.error is not None:
            raise turns.error
        return turns.is_done

    def abandon(self) -> None:
        self._abandon()
        if self._turns.is_read.is_set():  # a process that ends while it frees tensors is aborted
            self._thread.join()
