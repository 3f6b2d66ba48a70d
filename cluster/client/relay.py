"""Keeps gRPC's blocking calls off the caller's thread, where Ctrl-C can land at any point.

gRPC notes a read as due and then starts it, and counts a call and then starts the channel's
poller. A `KeyboardInterrupt` between two such steps leaves the poller waiting for a read that never
began, or the channel with no poller. Python raises it only on the main thread, so other threads
make the call, and the caller touches only a lock and queues, whose operations are atomic.
"""

import _thread
import contextvars
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

READ_AHEAD = 16  # replies; beyond them, gRPC's flow control holds the server back

_END = object()
_SIGNAL_CHECK_S = 0.1  # a signal that comes just before a wait does not wake it


def relay(
    start: Callable[[], Any], read: Callable[[Any], Iterable[Any]] = iter
) -> Generator[Any, None, None]:
    """Yield the replies that `read` finds in the call that `start` makes, or raise its error.

    However the generator ends, the call is cancelled and both threads end.
    """
    outcomes: SimpleQueue[Any] = SimpleQueue()
    started: SimpleQueue[Any] = SimpleQueue()
    permits: SimpleQueue[bool] = SimpleQueue()  # one for each read; False to stop
    for _ in range(READ_AHEAD - 1):
        permits.put(True)
    wanted = threading.Lock()
    context = contextvars.copy_context()  # tracing interceptors find the caller's span there

    def call_and_read() -> None:
        try:
            started.put(call := start())
            for reply in read(call):
                outcomes.put(reply)
                if not permits.get():
                    return
            outcomes.put(_END)
        except Exception as error:
            started.put(None)
            outcomes.put(error)

    def supervise() -> None:
        try:
            threading.Thread(target=context.run, args=[call_and_read], daemon=True).start()
        except RuntimeError as error:  # the process is out of threads
            outcomes.put(error)
            return
        with wanted:
            permits.put(False)
            if (call := started.get()) is not None:
                call.cancel()

    with wanted:
        _thread.start_new_thread(supervise, ())  # `Thread.start` is not safe to interrupt either
        while (outcome := _wait_for(outcomes)) is not _END:
            if isinstance(outcome, Exception):
                raise outcome
            permits.put(True)
            yield outcome


def _wait_for(outcomes: SimpleQueue[Any]) -> Any:
    while True:
        with suppress(Empty):
            return outcomes.get(timeout=_SIGNAL_CHECK_S)
