"""Pages in and out of a running engine, for other threads. Every call blocks.

Only the engine's thread touches blocks, so each chunk visits it between two steps. Laying pages
out, the disk and the network all take their time on the caller's.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from shoal.engine.cache.block_pool import BlockPool
from shoal.engine.errors import InvalidRequest
from shoal.engine.inputs import BlockHash
from shoal.engine.tiers.disk import DiskTier
from shoal.engine.tiers.host_tier import HostTier
from shoal.engine.tiers.pages import Page, PageName
from shoal.engine.tiers.runner import TierRunner

T = TypeVar("T")
BetweenSteps = Callable[[Callable[[], Any]], Future[Any]]

# Followers' bytes pass through the engine's thread. A GPU's steps are short, and a CPU's few.
_GPU_CHUNK_BYTES, _CPU_CHUNK_BYTES = 16 << 20, 32 << 20
_GENTLE_TOKENS = 1 / 8  # whose worth in bytes adds about a tenth to a step that only decodes


class PageDesk:
    """Its calls raise `Unavailable` once the engine has stopped."""

    between_steps: BetweenSteps

    def __init__(
        self, pool: BlockPool, host: HostTier, disk: DiskTier | None, runner: TierRunner
    ) -> None:
        self.key, self.page_sizes = runner.key, runner.page_sizes
        self.block_size = host.index.block_size
        self._pool, self._host, self._disk, self._runner = pool, host, disk, runner
        self.num_urgent = 0
        self._chunk_bytes = _GPU_CHUNK_BYTES if runner.asynchronous else _CPU_CHUNK_BYTES
        self._one_chunk = threading.Lock()  # so that the slots always have room for it

    @property
    def pool_bytes(self) -> int:
        index, first = self._host.index, PageName(0, b"")
        if not self.page_sizes:  # an encoder keeps nothing
            return 0
        return self._pool.num_blocks * self.page_sizes[0] // index.num_blocks(first)

    @contextmanager
    def urgently(self) -> Iterator[None]:
        """Meanwhile visits may take half of the engine's time. Enter it from one thread only."""
        self.num_urgent += 1
        try:
            yield
        finally:
            self.num_urgent -= 1

    def reach(self, hashes: Sequence[BlockHash]) -> int:
        """The most blocks after which this engine could go on, by way of any tier."""

        def look() -> int:
            length = self._host.index.reach(hashes, self.has)
            self._host.touch(self._host.index.needed(hashes, length))
            return length

        return self._on_engine(look)

    def offer(self, hashes: Sequence[BlockHash], start: int) -> tuple[int, list[PageName]]:
        """Its reach, and the pages that take there an engine whose own reach is `start`."""
        length = self.reach(hashes)
        return length, self._host.index.needed(hashes, length, start)

    def lacking(self, names: Sequence[PageName]) -> list[PageName]:
        return self._on_engine(lambda: [name for name in names if not self.has(name)])

    def size_of(self, names: Iterable[PageName]) -> int:
        return sum(self.page_sizes[name.kind] for name in names)

    def is_worth(self, names: Sequence[PageName], blocks_gained: int) -> bool:
        """Whether copying them in is quicker than computing that many blocks."""
        worth = blocks_gained * self.block_size * self._runner.bytes_worth_a_token
        return 0 < self.size_of(names) <= worth

    def hottest(self, most_bytes: int) -> list[PageName]:
        if most_bytes <= 0 or not self.page_sizes:
            return []

        def look() -> list[PageName]:
            names = islice(self._pool.hottest(), most_bytes // min(self.page_sizes) * 8)
            return [*dict.fromkeys(map(self._host.index.page, names))]

        pages, size = [], 0
        for page in self._on_engine(look):
            if (size := size + self.page_sizes[page.kind]) <= most_bytes:
                pages.append(page)
        return pages

    def export(self, names: Sequence[PageName], *, from_disk: bool = True) -> Iterator[list[Page]]:
        """In chunks. A page that has gone meanwhile is left out."""
        for chunk in self._chunks(names):
            with self._one_chunk:
                found, raw = self._take_out(chunk)
            pages = {page.name: page for page in self._runner.to_pages(found, raw)}
            if from_disk:
                pages |= {page.name: page for page in self._read(set(chunk) - pages.keys())}
            yield [pages[name] for name in chunk if name in pages]

    def accept(self, pages: Sequence[Page], *, gently: bool = False) -> None:
        """Cache them. They must come from an engine with the same `key`.

        `gently` spreads the copies over more steps, so that running streams hardly notice.
        """
        sizes = dict(enumerate(self.page_sizes))
        if any(sizes.get(page.name.kind) != len(page.data) for page in pages):
            raise InvalidRequest("a page of KV is not of this model")
        by_name = {page.name: page for page in pages}
        is_spread = gently and not self._runner.asynchronous  # a GPU copies beside its steps
        most_bytes = _GENTLE_TOKENS * self._runner.bytes_worth_a_token if is_spread else math.inf
        for chunk in self._chunks([*by_name], most_bytes):
            raw = self._runner.to_raw([by_name[name] for name in chunk])
            with self._one_chunk:
                self._on_engine(partial(self._host.land, chunk, raw))

    def load(self, names: Sequence[PageName]) -> bool:
        """From the disk. Returns whether it had them all; it stops at a chunk that is not whole."""
        for chunk in self._chunks(names):
            self.accept(pages := self._read(chunk))
            if len(pages) < len(chunk):
                return False
        return True

    def has(self, page: PageName) -> bool:
        """For the engine's thread."""
        return self._host.has(page) or bool(self._disk and self._disk.has(page))

    def _take_out(self, names: Sequence[PageName]) -> tuple[list[PageName], Any]:
        def at_once() -> tuple[list[PageName], Any]:
            found, held = self._host.stage(names)
            return found, held and self._host.collect(held)

        if not self._runner.asynchronous:
            return self._on_engine(at_once)
        found, held = self._on_engine(partial(self._host.stage, names))  # copied beside a step
        return found, held and self._on_engine(partial(self._host.collect, held))

    def _read(self, names: Iterable[PageName]) -> list[Page]:
        if (disk := self._disk) is None:
            return []
        pages = (disk.read(name, self.page_sizes[name.kind]) for name in names if disk.has(name))
        return [page for page in pages if page]

    def _chunks(
        self, names: Sequence[PageName], most_bytes: float = math.inf
    ) -> Iterator[list[PageName]]:
        chunk: list[PageName] = []
        size = blocks = 0
        for name in names:
            size += self.page_sizes[name.kind]
            blocks += self._host.index.num_blocks(name)
            is_full = size > min(most_bytes, self._chunk_bytes)
            if chunk and (is_full or 2 * blocks > self._runner.num_slots):
                yield chunk
                chunk = []
                size, blocks = self.page_sizes[name.kind], self._host.index.num_blocks(name)
            chunk.append(name)
        if chunk:
            yield chunk

    def _on_engine(self, work: Callable[[], T]) -> T:
        result: T = self.between_steps(work).result()
        return result
