"""What the engine needs from whatever holds adapters' weights."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from shoal.engine.inputs import Adapter


class AdapterContent(NamedTuple):
    """An adapter that has been read and found to suit the model."""

    num_bytes: int  # that it takes on a rank
    parts: list[bytes]


class AdapterStore(Protocol):
    max_count: int
    max_bytes: int

    def read(self, adapter: Adapter) -> AdapterContent:
        """On any thread. It raises `InvalidRequest`, as when the files have changed."""

    def install(self, slot: int, content: AdapterContent) -> Iterator[None]:
        """Fill an empty slot. Steps may run wherever it yields. It may raise `Overloaded`."""

    def evict(self, slot: int) -> None: ...
