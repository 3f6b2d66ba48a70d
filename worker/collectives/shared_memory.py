"""The collective of CPU ranks on one host: tensors through shared memory, plans through sockets."""

import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import BinaryIO, Self

import torch
from torch import Tensor

from shoal.worker.collectives.interface import Collective, RankLost
from shoal.worker.collectives.links import Link, UnixListener
from shoal.worker.kernels.cpu import library
from shoal.worker.kernels.cpu.library import ffi, pointer

_AWAKE_S = 0.005


class SharedMemoryCollective(Collective):
    """Rank 0 calls `create`, sends `address` to the others and calls `accept`; they `join`."""

    address: str

    def __init__(self, rank: int, size: int, timeout_s: float) -> None:
        routines = library.load_library()
        if routines is None:
            raise RuntimeError("the shared-memory collective needs the C library")
        self.rank, self.size, self._routines = rank, size, routines
        self.native = ffi.new("Group *", {"rank": rank, "size": size, "timeout_s": timeout_s})
        self._listener: UnixListener | None = None
        self.links: list[Link] = []
        # Not in `close`: another thread may still be waiting on these descriptors, in C.
        weakref.finalize(self, _close_all, self.links)

    @staticmethod
    def available() -> bool:
        return library.load_library() is not None

    @classmethod
    def create(cls, size: int, timeout_s: float) -> Self:
        leader = cls(0, size, timeout_s)
        leader._listener = UnixListener()
        leader.address = leader._listener.address
        return leader

    def accept(self, check: Callable[[], object] = lambda: None) -> None:
        """Wait for the other ranks. `check` is called often, and may raise to give up."""
        assert self._listener is not None
        with closing(self._listener), _nameless_file() as file:
            file.truncate(self._routines.shoal_segment_bytes(self.size))
            links = self._listener.accept(self.size, file.fileno(), self.timeout_s, check)
            self._attach(links, file.fileno())

    @classmethod
    def join(cls, address: str, rank: int, size: int, timeout_s: float) -> Self:
        follower = cls(rank, size, timeout_s)
        follower.address = address
        link, descriptor = Link.connect(address, rank, timeout_s)
        with open(descriptor, "r+b"):
            follower._attach([link], descriptor)
        return follower

    def _attach(self, links: Sequence[Link], descriptor: int) -> None:
        self._segment = ffi.from_buffer(mmap.mmap(descriptor, 0))
        self._descriptors = ffi.new("int32_t[]", [link.fileno() for link in links])
        self.links += links
        self.native.segment, self.native.links = self._segment, self._descriptors
        self.native.link_count = len(links)

    @property
    def timeout_s(self) -> float:
        """The longest that one rank waits for another."""
        return float(self.native.timeout_s)

    @timeout_s.setter
    def timeout_s(self, seconds: float) -> None:
        self.native.timeout_s = seconds

    def stay_awake(self) -> None:
        """For a rank with cores to itself. Where they are shared, spinning delays a peer.

        A rank with fewer heads waits in every layer. Asleep, it would wake late for its next part.
        """
        self.native.extra_spin_s = _AWAKE_S

    def all_reduce(self, x: Tensor) -> Tensor:
        if x.is_floating_point() and x.dtype != torch.float64:
            total = x.float().contiguous()
            self.raise_for(self._routines.shoal_all_reduce(self.native, pointer(total), x.numel()))
            return total.to(x.dtype)
        parts = x.new_empty(self.size, *x.shape)
        self._gather(x, 1, [x.numel()] * self.size, parts)
        return sum(parts[1:], parts[0])

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        joined = x.new_empty(len(x), sum(widths)) if self.rank == 0 else None
        self._gather(x, len(x), widths, joined)
        return joined

    def all_gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        joined = x.new_empty(len(x), sum(widths))
        self._gather(x, len(x), widths, joined)
        return joined

    def broadcast(self, x: Tensor) -> Tensor:
        received = x.new_empty(x.shape) if self.rank else None
        self._gather(x, 1, [x.numel()] + [0] * (self.size - 1), received)
        return x if received is None else x.copy_(received)

    def _gather(self, x: Tensor, rows: int, widths: Sequence[int], joined: Tensor | None) -> None:
        if x.numel() < rows * widths[self.rank]:
            raise ValueError(f"rank {self.rank} has fewer than {widths[self.rank]} columns to give")
        x = x.contiguous()
        sizes, gather = [width * x.dtype.itemsize for width in widths], self._routines.shoal_gather
        self.raise_for(gather(self.native, pointer(x), rows, sizes, pointer(joined)))

    def send_message(self, message: bytes) -> None:
        for link in self.links:
            link.send(message, self.timeout_s)

    def receive_message(self) -> bytes:
        return self.links[0].receive()

    def check(self) -> None:
        """Raise `RankLost` if a peer has died. Safe from any thread."""
        for link in self.links:
            link.check()

    def raise_for(self, status: int) -> None:
        """Explain the result of a call to the C library that used this group."""
        if status == library.constants.PEER_LATE:
            raise RankLost(f"a rank did not answer within {self.timeout_s:g} s")
        if status == library.constants.PEER_GONE:
            self.check()
            raise RankLost("another rank is gone")

    def close(self) -> None:
        """Wake every rank that waits, this one included. Safe from any thread."""
        if self._listener is not None:
            self._listener.close()
        for link in self.links:
            link.hang_up()


def _nameless_file() -> BinaryIO:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create("shoal-ranks"), "r+b")  # takes no room in /dev/shm
    return tempfile.TemporaryFile()


def _close_all(links: Sequence[Link]) -> None:
    for link in links:
        link.close()
