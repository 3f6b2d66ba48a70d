"""Keeps requests and changes of the weights apart."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident


class Gate:
    """A change waits for the requests that are inside, and new ones wait for the change."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._is_shut = False
        self._holders: set[int] = set()  # threads

    def enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_shut or get_ident() in self._holders)
            self._inside += 1

    def leave(self) -> None:
        with self._changed:
            self._inside -= 1
            self._changed.notify_all()

    @contextmanager
    def held(self) -> Iterator[None]:
        """No change comes between the requests that this thread starts meanwhile."""
        self.enter()
        try:
            self._holders.add(get_ident())
            yield
        finally:
            self._holders.discard(get_ident())
            self.leave()

    @contextmanager
    def shut(self) -> Iterator[None]:
        """For one thread at a time."""
        try:
            with self._changed:
                self._is_shut = True
                self._changed.wait_for(lambda: not self._inside)
            yield
        finally:
            with self._changed:
                self._is_shut = False
                self._changed.notify_all()
