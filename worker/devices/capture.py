"""Captures CUDA graphs on all ranks or on none, and leaves the GPU usable either way."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

import torch

from shoal.worker.collectives.interface import RankLost
from shoal.worker.devices.executor import LoadedRank
from shoal.worker.devices.graphs import Work

_FAULT_BYTES = 256
_STREAMS = 32  # that torch has for each GPU, and hands out in turn

_spoilt: list[torch.cuda.CUDAGraph] = []  # torch's allocator of pinned memory still points at them
_stream_of: WeakKeyDictionary[torch.cuda.CUDAGraph, torch.cuda.Stream] = WeakKeyDictionary()


class GraphFault(Exception):
    """Why there are no graphs. Every rank raises it at the same point."""


@contextmanager
def together(rank: LoadedRank) -> Iterator[None]:
    """Every rank enters it at once. If the block fails on any of them, all raise `GraphFault`."""
    fault = ""
    try:
        yield
    except (torch.OutOfMemoryError, RankLost):
        raise
    except Exception as error:  # if the device itself has faulted, the exchange raises again
        fault = str(error).strip().partition("\n")[0] or type(error).__name__
    texts = torch.zeros(rank.collective.size, _FAULT_BYTES, dtype=torch.int64)
    own = list(fault.encode()[:_FAULT_BYTES])
    texts[rank.collective.rank, : len(own)] = torch.tensor(own)
    for index, text in enumerate(
        rank.collective.all_reduce(texts.to(rank.kernels.device)).tolist()
    ):
        if fault := bytes(filter(None, text)).decode(errors="ignore"):
            raise GraphFault(f"rank {index}: {fault}" if index else fault)


class Recorder:
    """Captures graphs that share one pool of memory, as only one of them runs at a time."""

    def __init__(self, rank: LoadedRank) -> None:
        self._rank = rank
        self._pool = torch.cuda.graph_pool_handle()
        with together(rank):
            self._stream = _unused_stream()

    def __call__(self, work: Work) -> Work:
        # A dry run does what a capture forbids: compiling, connecting, cuBLAS's set-up.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        _stream_of[graph] = self._stream
        with together(self._rank), _no_collection():
            if not self._rank.kernels.capturable:  # the dry run may have had a kernel replaced
                raise RuntimeError("what replaces a kernel that failed its check waits for the GPU")
            try:
                self._capture(graph, work)
            except Exception:
                self._abandon(graph)
                raise
        return graph.replay

    def _capture(self, graph: torch.cuda.CUDAGraph, work: Callable[[], object]) -> None:
        # Other threads, NCCL's among them, go on using the GPU meanwhile.
        capturing = torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        )
        with torch.cuda.stream(self._stream), capturing:  # which keeps the stream if it fails
            work()

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """If CUDA ends a capture, torch 2.11 leaves its allocator and its generator inside it.

        Only a private call releases the first, and only a capture that succeeds the second.
        """
        device = self._rank.kernels.device
        with suppress(RuntimeError):  # torch has cleaned up, or CUDA had no objection
            torch._C._cuda_endAllocateToPool(device.index, self._pool)
            _spoilt.append(graph)
        self._pool, number = torch.cuda.graph_pool_handle(), torch.ones(1, device=device)
        self._capture(torch.cuda.CUDAGraph(), number.zero_)


def _unused_stream() -> torch.cuda.Stream:
    """Freeing a graph frees its stream's cuBLAS workspace, which others from there still use."""
    taken = list(_stream_of.values())
    for _ in range(_STREAMS):
        if (stream := torch.cuda.Stream()) not in taken:
            return stream
    raise RuntimeError("other models in this process have graphs on every one of torch's streams")


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing another engine's graphs would spoil a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
