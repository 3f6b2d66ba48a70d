"""A rank's GPU: its memory, and the CUDA calls behind the graphs."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from shoal.engine.cache.memory_plan import Memory
from shoal.engine.errors import SetupError
from shoal.engine.plan import StepPlan
from shoal.worker.devices.cpu import Device, Execute
from shoal.worker.devices.executor import Executor, LoadedRank
from shoal.worker.devices.graphs import GraphExecutor, Work
from shoal.worker.devices.rehearsal import rehearse

# Allowances for what torch's allocator does not see. The driver could say how much that is, but
# its figure also counts any other replica that is loading on the same GPU.
DRIVER_BYTES = 384 << 20  # compiled kernels, graphs and cuBLAS
NCCL_BYTES = 1 << 30


class CudaDevice(Device):
    asynchronous = True

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        self._foreign = 0  # what the rest of this process had reserved before the rank loaded
        torch.cuda.set_device(self.torch_device)

    def memory(self) -> Memory:
        gc.collect()  # an engine that was closed may still hold its pool
        self._foreign = self._reserved_at_rest()
        available, total = torch.cuda.mem_get_info(self.torch_device)
        return Memory(total, available)

    def allocate(self, shape: Sequence[int]) -> Tensor:
        with self._advice("allocating the KV pool", "--memory-fraction"):
            return torch.zeros(*shape, dtype=torch.uint8, device=self.torch_device)

    def measure(self, rank: LoadedRank) -> int:
        """Graphs keep their working memory to themselves, so it adds to the largest step's."""
        with self._advice("trying the largest step", "--max-batch-tokens or --max-running"):
            self._reserved_at_rest()
            static_buffers = GraphExecutor(rank, _run_once) if _uses_graphs(rank) else None
            graphs = torch.cuda.memory_reserved(self.torch_device) - self._reserved_at_rest()
            torch.cuda.reset_peak_memory_stats(self.torch_device)
            rehearse(rank)
            peak = torch.cuda.max_memory_reserved(self.torch_device) - self._foreign
            del static_buffers
            self._reserved_at_rest()
        return peak + graphs + DRIVER_BYTES + (NCCL_BYTES if rank.collective.size > 1 else 0)

    def executor(self, rank: LoadedRank) -> Execute:
        with self._advice("capturing CUDA graphs", "--memory-fraction"):
            execute = GraphExecutor(rank, _Recorder()) if _uses_graphs(rank) else Executor(rank)

        def on_this_gpu(plan: StepPlan, last_sampled: Tensor | None) -> Tensor | None:
            torch.cuda.set_device(self.torch_device)  # each thread has its own current device
            return execute(plan, last_sampled)

        return on_this_gpu

    def _reserved_at_rest(self) -> int:
        torch.cuda.synchronize(self.torch_device)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.torch_device)

    @contextmanager
    def _advice(self, doing: str, flags: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            message = f"{self.torch_device} ran out of memory while {doing}; lower {flags}"
            raise SetupError(message) from error


class _Recorder:
    """Captures graphs that share one pool of memory, as only one of them runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, work: Work) -> Work:
        # A dry run does what a capture forbids: compiling, connecting, cuBLAS's set-up.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        self._stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # Freeing another engine's graphs would spoil the capture, so no garbage is collected.
        collecting = gc.isenabled()
        gc.disable()
        try:
            # Other threads, NCCL's among them, go on using the GPU meanwhile.
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                work()
        finally:
            if collecting:
                gc.enable()
        return graph.replay


def _uses_graphs(rank: LoadedRank) -> bool:
    wanted = os.environ.get("SHOAL_CUDA_GRAPHS") != "0"
    return wanted and rank.model.capturable and rank.kernels.capturable


def _run_once(work: Work) -> Work:
    work()
    return work
