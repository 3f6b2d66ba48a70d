"""One rank: a slice of the weights and of the KV heads, and no state of any request."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.engine.cache.memory_plan import Footprint, Memory, MemoryPlan, plan_memory
from shoal.engine.plan import Capacity
from shoal.worker.adapters.catalogue import AdaptableTensor
from shoal.worker.adapters.holder import AdapterHolder
from shoal.worker.checks import Checks
from shoal.worker.collectives.interface import Collective, RankLost
from shoal.worker.collectives.shared_memory import SharedMemoryCollective
from shoal.worker.devices.cpu import Device, Execute
from shoal.worker.devices.host import host_cores, return_freed_memory, threads_per_rank
from shoal.worker.kernels import load_kernels
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.models.interface import Model
from shoal.worker.pages import room
from shoal.worker.pages.slots import HostSlots
from shoal.worker.ranks.claim import Claim
from shoal.worker.ranks.head import RankHead, measure_head, open_named_head, start_head
from shoal.worker.ranks.pipeline import StageSteps
from shoal.worker.ranks.reading import blueprint_for, check_unused, read_model
from shoal.worker.ranks.spec import RankSpec
from shoal.worker.ranks.stage_links import StageLinks


@dataclass(frozen=True, slots=True)
class RankInfo:
    pid: int
    device: str
    kv_heads: int
    node: str
    stage: int = 0
    layers: int | None = None  # of its stage, if there are several


class StageReport(NamedTuple):
    """What rank 0 has to know of a later stage."""

    used: list[str]  # the checkpoint's tensors
    adaptable: list[tuple[str, tuple[int, int], int | None]]  # name, shape and experts


class Rank:
    """Made, then `load` alone, then `settle` with all the others; then `execute` runs plans."""

    model: Model
    pool: Tensor
    capacity: Capacity
    execute: Execute
    memory_plan: MemoryPlan
    peers: list[RankInfo]
    adapters: AdapterHolder
    slots: HostSlots
    keeps_evicted: bool
    head: RankHead | None = None
    steps: StageSteps | None = None  # in a pipeline
    unused_note: str | None = None  # on the checkpoint's tensors that the model leaves alone

    def __init__(
        self,
        spec: RankSpec,
        checkpoint: Checkpoint,
        device: Device,
        collective: Collective,
        checks: Checks | None = None,
        links: StageLinks | None = None,
    ) -> None:
        """Raises `SetupError` if the model cannot run or cannot fit, before any weight is read."""
        settings = spec.settings
        self.spec, self.device, self._checkpoint = spec, device, checkpoint
        self.everyone, self._links, self.checks = collective, links, checks or Checks()
        self.collective = links.group if links else collective  # those that share its layers
        self._stages_repeat = True
        self.blueprint = blueprint_for(checkpoint, settings, open_named_head(spec))
        self._footprints = [self.blueprint.footprint(r) for r in range(len(spec.placements))]
        self._claim: Claim | None = None
        self._memory = self._look_at_memory()
        if spec.rank == 0:  # until the others report, their memory is taken to be like this one
            self._plan([self._memory] * len(spec.placements), self._footprints)
        ranks_on_host = spec.ranks_on_node * spec.replicas_on_host
        self.threads = threads = settings.threads or threads_per_rank(ranks_on_host)
        self._has_own_cores = ranks_on_host * threads <= host_cores()
        torch.set_num_threads(threads)
        self.choose_kernels()

    def choose_kernels(self, without: Collection[str] = ()) -> None:
        """Before `load`. `without` names the checks whose parts are not to be used."""
        self.kernels = load_kernels(
            self.device.torch_device,
            self.blueprint.dtype,
            threads=self.threads,
            deterministic=self.spec.settings.deterministic,
            checks=self.checks,
            without=without,
        )

    @property
    def repeatable(self) -> bool:
        """Whether a request's bits depend on nothing else, the number of ranks included."""
        return self.kernels.repeatable and self.blueprint.repeatable and self._stages_repeat

    @torch.no_grad()
    def load(self) -> StageReport | None:
        """The first rank of each later stage has a report, for rank 0's `hear_stages`."""
        parts = (self.blueprint, self._checkpoint, self.kernels, self.collective)
        self.model, self._used = read_model(*parts)
        slots = self.spec.settings.max_adapters
        self.adapters = AdapterHolder(self.kernels.adapters, slots, self.everyone)
        if not self._links:
            self.hear_stages([])
        if self.collective.rank or not self.spec.stage:
            return None
        tensors = self.adapters.catalogue.tensors.items() if slots else ()
        return StageReport([*self._used], [(n, each.shape, each.experts) for n, each in tensors])

    def hear_stages(self, reports: Sequence[StageReport]) -> None:
        if self.spec.rank:
            return
        for stage, report in enumerate(reports, 1):
            self._used.update(report.used)
            for name, shape, experts in report.adaptable:
                self.adapters.catalogue.tensors[name] = AdaptableTensor(shape, experts, stage=stage)
        self.unused_note = check_unused(self.blueprint, self._checkpoint, self._used)

    @torch.no_grad()
    def settle(self) -> None:
        """Agree on one pool size. Every rank solves the same plan from the same reports."""
        own = self._memory
        reports = self._exchange(os.getpid(), own.total, own.available, own.replicas)
        self._memories = [Memory(total, free, replicas) for _, total, free, replicas in reports]
        self.peers = [self._describe(rank, report[0]) for rank, report in enumerate(reports)]
        if self._links:  # each stage has weights of its own, in formats of their own
            self._stages_repeat = all(each for [each] in self._exchange(self.kernels.repeatable))
        self._estimate = self._plan(self._memories, self._footprints)
        self.model.verify()
        self.prepare_steps()

    @torch.no_grad()
    def prepare_steps(self) -> None:
        """The rest of `settle`. All ranks do it again if their kernels have changed since."""
        self.execute, self.memory_plan = _refuse, self._estimate
        self.head = self.steps = None
        self._attach(replace(self.memory_plan.capacity, num_blocks=1))
        if (measured := self.device.measure(self)) is not None:
            measured = max(measured, measure_head(self, self.device))
            footprints = [
                replace(footprint, measured=report[0])
                for footprint, report in zip(
                    self._footprints, self._exchange(measured), strict=True
                )
            ]
            self.memory_plan = self._plan(self._memories, footprints, profiled=self.capacity)
        self._attach(self.memory_plan.capacity)
        self.execute = self.device.executor(self)
        if self._links:
            self.steps = StageSteps(self, self.device, self._links.relay, self.execute)
            self.execute = self.steps.launch
        self.head = start_head(self, self.device)
        self._make_slots()
        planned = sum(usage.total for usage in self.memory_plan.usage)
        tight = self.spec.settings.device == "cpu" and 2 * planned > min(self.memory_plan.budgets)
        return_freed_memory(from_now_on=tight)
        if self._has_own_cores and isinstance(self.collective, SharedMemoryCollective):
            self.collective.stay_awake()

    def draft_head(self) -> RankHead:
        if (head := self.head) is None:
            raise RankLost("the ranks have been closed")
        return head

    def catch_up(self) -> None:
        """Take back the steps in flight. Ranks do so before they wait for other stages."""
        if steps := self.steps:
            steps.catch_up()

    def stage_steps(self) -> StageSteps:
        if (steps := self.steps) is None:
            raise RankLost("the ranks have been closed")
        return steps

    def close(self) -> None:
        self.execute = _refuse  # frees any CUDA graphs, which NCCL's shutdown waits for
        self.head = self.steps = None
        if self._claim is not None:
            self._claim.close()

    def _look_at_memory(self) -> Memory:
        memory, settings = self.device.memory(), self.spec.settings
        if settings.device != "cpu" or self.spec.replicas_on_host == 1:
            return memory
        self._claim = Claim(blake2b(settings.model_dump_json().encode(), digest_size=8).hexdigest())
        available = min(memory.available + self._claim.held_by_all(), memory.total)
        return Memory(memory.total, available, self.spec.replicas_on_host)

    def _plan(
        self, memories: list[Memory], footprints: list[Footprint], profiled: Capacity | None = None
    ) -> MemoryPlan:
        settings, placements = self.spec.settings, self.spec.placements
        one_node = self.spec.ranks_on_node == len(placements)
        named = []
        for rank, (memory, placement) in enumerate(zip(memories, placements, strict=True)):
            host = "this host" if one_node else f"node {placement.node}"
            name = host if settings.device == "cpu" else f"rank {rank}'s GPU"
            named.append(replace(memory, name=name))
        return plan_memory(settings, self.blueprint.context, footprints, named, profiled)

    def _make_slots(self) -> None:
        settings, capacity = self.spec.settings, self.capacity
        share = self.device.host_share(self.spec.ranks_on_node)
        size = 0 if capacity.text_tokens else room.tier_bytes(settings, self.pool.nbytes, share)
        own = room.num_slots(settings, capacity, size, self.pool.nbytes // capacity.num_blocks)
        count, least = map(min, zip(*self._exchange(own, size), strict=True))
        self.slots = HostSlots(self.pool, count, self.device)
        self.keeps_evicted = bool(least or settings.kv_offload.disk)
        if least:
            self.slots.memory  # noqa: B018 (pinning it would stall a step)

    def _attach(self, capacity: Capacity) -> None:
        shape = self.blueprint.pool_shape(self.spec.rank, capacity.num_blocks, capacity.block_size)
        self.capacity, self.pool = capacity, self.device.allocate(shape)
        self.model.attach(self.pool, capacity)
        if self.model.tower:
            self.model.tower.attach(capacity)

    def _exchange(self, *numbers: int) -> list[list[int]]:
        """Give every rank every rank's numbers."""
        table = torch.zeros(self.everyone.size, len(numbers), dtype=torch.int64)
        table[self.everyone.rank] = torch.tensor(numbers)
        return self.everyone.all_reduce(table.to(self.device.torch_device)).tolist()

    def _describe(self, rank: int, pid: int) -> RankInfo:
        placement = self.spec.placements[rank]
        device = "cpu" if self.spec.settings.device == "cpu" else f"cuda:{placement.gpu}"
        heads, layers = len(self.blueprint.heads[rank].kv), self.blueprint.layers_of(rank)
        stage = rank // self.blueprint.size
        return RankInfo(pid, device, heads, placement.node, stage, len(layers) if layers else None)


def _refuse(*_: object) -> None:
    raise RankLost("the ranks have been closed")
