"""Which hashes an engine has cached, and where, for a reader on another thread."""

import threading
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from shoal.engine.inputs import BlockHash

_MEMORY, _NOWHERE, _DISK = range(3)  # a hash's list in `CacheChanges`


class CacheChanges(NamedTuple):
    added: list[BlockHash]  # now in the pool or in host memory
    removed: list[BlockHash]  # now in no tier
    on_disk: list[BlockHash]  # now there alone


class CacheJournal:
    """The tiers bound it.

    The pool and host memory count as one. Nearly every block goes from one to the other, so to
    tell them apart would double a router's work, over a copy that takes one step.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_memory: Counter[BlockHash] = Counter()  # in how many tiers
        self._on_disk: set[BlockHash] = set()
        self._last_told: dict[BlockHash, int] = {}  # of those that are somewhere else now

    def record(self, name: Hashable, cached: bool) -> None:
        if not isinstance(name, bytes):  # one cache group speaks for all of them
            return
        with self._lock:
            before = self._place(name)
            count = self._in_memory.pop(name, 0) + (1 if cached else -1)
            if count > 0:
                self._in_memory[name] = count
            self._note_move(name, before)

    def record_on_disk(self, name: BlockHash, is_there: bool) -> None:
        with self._lock:
            before = self._place(name)
            (self._on_disk.add if is_there else self._on_disk.discard)(name)
            self._note_move(name, before)

    def take_changes(self, full: bool = False) -> CacheChanges:
        """What has changed since the last call, or with `full` all that is cached."""
        with self._lock:
            moved, self._last_told = self._last_told, {}
            if full:
                return CacheChanges(
                    [*self._in_memory], [], [*self._on_disk - self._in_memory.keys()]
                )
            changes = CacheChanges([], [], [])
            for name in moved:
                changes[self._place(name)].append(name)
            return changes

    def _place(self, name: BlockHash) -> int:
        return _MEMORY if name in self._in_memory else _DISK if name in self._on_disk else _NOWHERE

    def _note_move(self, name: BlockHash, before: int) -> None:
        if self._last_told.setdefault(name, before) == self._place(name):
            del self._last_told[name]
