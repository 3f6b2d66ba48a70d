"""Writes pages to disk as requests let them go, so that a restart or a crash loses little."""

import threading
from contextlib import suppress
from itertools import islice

from shoal.engine.errors import Unavailable
from shoal.engine.tiers.desk import PageDesk
from shoal.engine.tiers.disk import DiskTier
from shoal.engine.tiers.pages import PageName

_AT_ONCE = 256


class Saver:
    """Past `most_waiting` pages it forgets the oldest, which memory will have lost by then."""

    def __init__(self, desk: PageDesk, disk: DiskTier, most_waiting: int) -> None:
        self._desk, self._disk, self._most_waiting = desk, disk, most_waiting
        self._waiting: dict[PageName, None] = {}
        self._changed = threading.Condition()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="shoal-saver", daemon=True)
        self._thread.start()

    def note(self, page: PageName) -> None:
        if not self._disk.has(page):
            with self._changed:
                self._waiting[page] = None
                if len(self._waiting) > self._most_waiting:
                    del self._waiting[next(iter(self._waiting))]
                self._changed.notify()

    def finish(self, timeout_s: float) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        with suppress(Unavailable):
            while names := self._next():
                unsaved = [name for name in names if not self._disk.has(name)]
                for pages in self._desk.export(unsaved, from_disk=False):
                    for page in pages:
                        self._disk.write(page)

    def _next(self) -> list[PageName]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closing)
            names = [*islice(self._waiting, _AT_ONCE)]
            for name in names:
                del self._waiting[name]
            return names
