"""What differs between a CPU rank and a GPU rank. This is the CPU; the GPU subclasses it."""

import gc
import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor

from shoal.engine.cache.memory_plan import Memory
from shoal.engine.plan import StepPlan
from shoal.worker.devices.adapted import AdaptedExecutor
from shoal.worker.devices.executor import Executor, LoadedRank
from shoal.worker.devices.host import host_memory, return_freed_memory
from shoal.worker.devices.openmp import torch_on_one_thread
from shoal.worker.kernels.cpu.kernels import CpuKernels

Execute = Callable[[StepPlan, Tensor | None], Tensor | None]


class CopyLane:
    """Where copies between the pool and host memory run. A CPU makes them at once."""

    def copying(self) -> AbstractContextManager[object]:
        """Those made within it start after the steps and the copies so far."""
        return torch_on_one_thread()

    def fence(self) -> None:
        """Make later steps wait for them."""

    def wait(self) -> None:
        """Make this thread wait for them."""


class Device:
    asynchronous = False
    torch_device = torch.device("cpu")

    def memory(self) -> Memory:
        """As it is before the weights load."""
        return Memory(*host_memory())

    def give_back_memory(self) -> None:
        """Let other programs, or a trainer in this one, have what nothing refers to any more."""
        gc.collect()
        return_freed_memory(from_now_on=False)

    def allocate(self, shape: Sequence[int]) -> Tensor:
        """The pool's bytes. A page costs nothing until a block in it is first written."""
        pages = mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # attention hops between blocks all over the pool
            pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=torch.uint8).view(*shape)

    def allocate_on_host(self, shape: Sequence[int]) -> Tensor:
        return Device.allocate(self, shape)

    def host_share(self, ranks_here: int) -> int:
        """The bytes of the host's free memory that are one rank's to take."""
        return host_memory()[1] // ranks_here

    def copy_lane(self) -> CopyLane:
        return CopyLane()

    def measure(self, rank: LoadedRank, *passes: LoadedRank) -> int | None:
        """All the bytes that the rank needs beside its pool, or None to trust the estimate.

        Every rank calls this at once, with a pool of one block and the real size of a step.
        `passes` are other things that it runs, each with an executor of its own.
        """
        return None

    def executor(self, rank: LoadedRank) -> Execute:
        """Every rank calls this at once, with its final pool."""
        execute = AdaptedExecutor(Executor(rank))
        return torch_on_one_thread()(execute) if isinstance(rank.kernels, CpuKernels) else execute

    def stepping(self, rank: LoadedRank) -> AbstractContextManager[object]:
        """For the parts of a step that lie outside its executor."""
        return torch_on_one_thread() if isinstance(rank.kernels, CpuKernels) else nullcontext()
