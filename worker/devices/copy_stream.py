"""Copies between a GPU and its host, on a stream of their own."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.worker.devices.cpu import CopyLane


class CopyStream(CopyLane):
    def __init__(self, device: torch.device) -> None:
        # torch hands streams out again, and those of this priority are never captured on.
        self._device, self._stream = device, torch.cuda.Stream(device, priority=-1)

    @contextmanager
    def copying(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield

    def fence(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def wait(self) -> None:
        self._stream.synchronize()


def pinned(memory: Tensor) -> Tensor:
    """In place. torch's own pinned memory is rounded up to a power of two, and never given back."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        raise SetupError("kv_offload: the host could not pin that much memory; lower memory")
    weakref.finalize(memory, runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
    return memory
