"""Reference-counted KV blocks. A released block keeps its name until its memory is needed."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable

from shoal.engine.inputs import BlockHash


class BlockPool:
    """Every block is held, cached (named, unheld and evictable) or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        self.journal = CacheJournal()
        # A stack, so that memory which was touched before is used again first.
        self._blank = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_named: dict[Hashable, int] = {}
        self._name_of: dict[int, Hashable] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._cached)

    def take(self) -> int:
        """Hold one block for writing. The caller has checked `num_free`."""
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            name = self._name_of.pop(block)
            del self._block_named[name]
            self.journal.record(name, cached=False)
        self.ref_counts[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        ref_counts = self.ref_counts
        for block in blocks:
            if not ref_counts[block]:
                del self._cached[block]
            ref_counts[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """Of the blocks that this frees, the earlier ones will be evicted first."""
        ref_counts = self.ref_counts
        for block in blocks:
            ref_counts[block] -= 1
            if ref_counts[block]:
                continue
            if block in self._name_of:
                self._cached[block] = None
            else:
                self._blank.append(block)

    def find(self, name: Hashable) -> int | None:
        return self._block_named.get(name)

    def publish(self, block: int, name: Hashable) -> None:
        """Offer a block whose KV exists and is final. The first block to get a name keeps it."""
        if name not in self._block_named and block not in self._name_of:
            self._block_named[name] = block
            self._name_of[block] = name
            self.journal.record(name, cached=True)

    def check(self) -> None:
        """Raise unless each block is in exactly one state."""
        held = [block for block, count in enumerate(self.ref_counts) if count > 0]
        if sorted([*held, *self._cached, *self._blank]) != list(range(self.num_blocks)):
            raise AssertionError("held, cached and blank blocks do not add up to the pool")
        if {block: name for name, block in self._block_named.items()} != self._name_of:
            raise AssertionError("the prefix index disagrees with itself")
        if any(block in self._name_of for block in self._blank):
            raise AssertionError("a blank block still has a name")


class CacheJournal:
    """Which hashes are cached, for a reader on another thread. Never larger than three pools."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cached: set[BlockHash] = set()
        self._changed: set[BlockHash] = set()

    def record(self, name: Hashable, cached: bool) -> None:
        if not isinstance(name, bytes):  # one cache group speaks for all of them
            return
        with self._lock:
            (self._cached.add if cached else self._cached.discard)(name)
            self._changed ^= {name}

    def take_changes(self, full: bool = False) -> tuple[list[BlockHash], list[BlockHash]]:
        """The hashes added and removed since the last call, or with `full` all that are cached."""
        with self._lock:
            changed, self._changed = self._changed, set()
            if full:
                return list(self._cached), []
            return list(changed & self._cached), list(changed - self._cached)
