"""A rank's GPU: its memory, and whether its steps run as graphs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from shoal.engine.cache.memory_plan import Memory
from shoal.engine.errors import SetupError
from shoal.engine.plan import StepPlan
from shoal.engine.settings import EngineSettings
from shoal.worker.devices.adapted import AdaptedExecutor, expects_adapters
from shoal.worker.devices.availability import gpus_on_host, is_switched_on
from shoal.worker.devices.capture import GraphFault, Recorder, together
from shoal.worker.devices.copy_stream import CopyStream, pinned
from shoal.worker.devices.cpu import CopyLane, Device, Execute
from shoal.worker.devices.executor import Executor, LoadedRank
from shoal.worker.devices.graphs import GraphExecutor, Work
from shoal.worker.devices.obstacles import Watch
from shoal.worker.devices.rehearsal import rehearse
from shoal.worker.devices.replay_check import check_replay

# Allowances for what torch's allocator does not see. The driver could say how much that is, but
# its figure also counts any other replica that is loading on the same GPU.
DRIVER_BYTES = 384 << 20  # compiled kernels and cuBLAS
NCCL_BYTES = 1 << 30
LAUNCH_BYTES = 4 << 10  # for each launch that a graph holds
ADAPTED_LAUNCHES = 2  # in the graphs of steps with adapters, for each one in the others
OWN_LAUNCHES = 1024  # in a step of one of Shoal's own models, which are not watched


def nccl_bytes(settings: EngineSettings) -> int:
    """Stages have more communicators, but small ones."""
    if settings.pipeline_parallel > 1:
        return NCCL_BYTES + NCCL_BYTES // 2
    return NCCL_BYTES if settings.num_ranks > 1 else 0


class CudaDevice(Device):
    asynchronous = True

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        self._foreign = 0  # what the rest of this process had reserved before the rank loaded
        self._has_obstacle = False  # whether the model does something that no graph can hold
        torch.cuda.set_device(self.torch_device)

    def memory(self) -> Memory:
        self.give_back_memory()  # an engine that was closed may still hold its pool
        self._foreign = torch.cuda.memory_reserved(self.torch_device)
        available, total = torch.cuda.mem_get_info(self.torch_device)
        return Memory(total, available)

    def give_back_memory(self) -> None:
        super().give_back_memory()
        self._reserved_at_rest()

    def allocate(self, shape: Sequence[int]) -> Tensor:
        with self._advice("allocating the KV pool", "--memory-fraction"):
            return torch.zeros(*shape, dtype=torch.uint8, device=self.torch_device)

    def allocate_on_host(self, shape: Sequence[int]) -> Tensor:
        return pinned(super().allocate_on_host(shape))

    def host_share(self, ranks_here: int) -> int:
        """Other GPUs' replicas will want theirs, and Ray hides those GPUs from this process."""
        return super().host_share(max(ranks_here, gpus_on_host()))

    def copy_lane(self) -> CopyLane:
        return CopyStream(self.torch_device)

    def measure(self, rank: LoadedRank, *passes: LoadedRank) -> int:
        """Graphs keep their working memory to themselves, so it adds to the largest step's."""
        with self._advice("trying the largest step", "--max-batch-tokens or --max-running"):
            self._reserved_at_rest()
            torch.cuda.reset_peak_memory_stats(self.torch_device)
            for each in (rank, *passes):
                rehearse(each)
            peak = torch.cuda.max_memory_reserved(self.torch_device) - self._foreign
            graphs = sum(map(self._measure_graphs, (rank, *passes)))
            self._reserved_at_rest()
        return peak + graphs + DRIVER_BYTES + nccl_bytes(rank.blueprint.settings)

    def executor(self, rank: LoadedRank) -> Execute:
        with self._advice("capturing CUDA graphs", "--memory-fraction"):
            graphs = self._proven_graphs(rank) if self._uses_graphs(rank) else None
            execute = AdaptedExecutor(graphs or Executor(rank))

        def on_this_gpu(plan: StepPlan, last_sampled: Tensor | None) -> Tensor | None:
            torch.cuda.set_device(self.torch_device)  # each thread has its own current device
            return execute(plan, last_sampled)

        return on_this_gpu

    def stepping(self, rank: LoadedRank) -> AbstractContextManager[object]:
        torch.cuda.set_device(self.torch_device)
        return nullcontext()

    def _uses_graphs(self, rank: LoadedRank) -> bool:
        """Every rank calls this at once: a kernel that failed on one may have left it a wait."""
        wanted = is_switched_on("SHOAL_CUDA_GRAPHS") and not self._has_obstacle
        refuses = not (wanted and rank.model.capturable and rank.kernels.capturable)
        refusals = torch.tensor([refuses], dtype=torch.int64, device=self.torch_device)
        return not rank.collective.all_reduce(refusals).item()

    def _measure_graphs(self, rank: LoadedRank) -> int:
        """Runs each bucket once, uncaptured. That is also when foreign code is watched."""
        if not self._uses_graphs(rank):
            return 0
        before = self._reserved_at_rest()
        try:
            if rank.model.runs_foreign_code:
                graphs, launches = _watched(rank)
            else:
                graphs, launches = GraphExecutor(rank, _run_once), OWN_LAUNCHES
        except GraphFault as fault:
            self._has_obstacle = True
            note = f"the model runs without CUDA graphs, which is slower: {fault}"
            rank.blueprint.notes.append(note)
            return 0
        working = torch.cuda.memory_reserved(self.torch_device) - before
        launches *= 1 + ADAPTED_LAUNCHES * expects_adapters(rank)
        return working + graphs.num_graphs * launches * LAUNCH_BYTES

    def _proven_graphs(self, rank: LoadedRank) -> GraphExecutor | None:
        graphs, fault = None, None
        try:
            graphs = GraphExecutor(rank, Recorder(rank))
            with together(rank):
                check_replay(graphs)
        except GraphFault as error:
            fault = str(error)

        name = f"CUDA graphs{rank.model.role}"
        return graphs if rank.checks.record(name, fault, "launching kernels one by one") else None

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


def _watched(rank: LoadedRank) -> tuple[GraphExecutor, int]:
    """An executor that has captured nothing, and the most launches that any of its steps takes."""
    with together(rank):
        graphs = GraphExecutor(rank, watch := Watch())
        if obstacle := watch.obstacle():
            raise ValueError(obstacle)
    return graphs, watch.launches


def _run_once(work: Work) -> Work:
    work()
    return work
