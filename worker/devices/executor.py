"""Takes a step's plan to the device, and through the model."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from shoal.engine.cache.kinds import Cross, State
from shoal.engine.plan import Capacity, Ints, StepPlan
from shoal.worker.checks import Checks
from shoal.worker.collectives.interface import Collective
from shoal.worker.devices.image_steps import step_features, with_images
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import Batch
from shoal.worker.models.interface import Blueprint, DeviceStep, Model


class LoadedRank(Protocol):
    """What running a step takes."""

    blueprint: Blueprint
    model: Model
    kernels: Kernels
    collective: Collective
    pool: Tensor
    capacity: Capacity
    checks: Checks


def slots_of(plan: StepPlan, group: int, capacity: Capacity) -> Ints:
    """Where in the pool each token's KV goes, or the state after it."""
    if isinstance(capacity.groups[group], State):
        return plan.state_slots
    tables = plan.table_starts[group]
    return _slots(plan.positions, plan.query_starts, plan.block_ids, tables, capacity.block_size)


def _slots(positions: Ints, starts: Ints, block_ids: Ints, tables: Ints, block_size: int) -> Ints:
    if len(positions) != len(tables):
        tables = tables.repeat(starts[1:] - starts[:-1])
    index, offset = np.divmod(positions, block_size)
    slots: Ints = block_ids[tables + index] * block_size + offset
    return slots


class Executor:
    """Runs each plan as it comes. Every rank has one, and calls it with the same plan."""

    def __init__(self, rank: LoadedRank) -> None:
        self.rank = rank
        self._device = rank.kernels.device
        self._on_host = self._device.type == "cpu"

    def __call__(self, plan: StepPlan, last_sampled: Tensor | None = None) -> Tensor | None:
        if len(plan.copies):
            self.rank.kernels.copy_blocks(self.rank.pool, self.tensor(plan.copies))
        if not len(plan.token_ids):
            return torch.empty(0, self.rank.blueprint.vocab_size, device=self._device)
        return self.rank.model.forward(self.prepare(plan, last_sampled))

    def tensor(self, array: Ints) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array, np.int32))
        return tensor if self._on_host else tensor.pin_memory().to(self._device, non_blocking=True)

    def prepare(self, plan: StepPlan, last_sampled: Tensor | None) -> DeviceStep:
        tensor, capacity = self.tensor, self.rank.capacity
        token_ids = tensor(plan.token_ids)
        if plan.token_ids.min() < 0:
            token_ids = self.resolve(token_ids, last_sampled)
        positions, starts = tensor(plan.positions), tensor(plan.query_starts)
        block_ids = tensor(plan.block_ids)
        turning = tensor(plan.rotary_positions) if len(plan.rotary_shifts) else None
        longest_query = int((plan.query_starts[1:] - plan.query_starts[:-1]).max())
        batches, attached_ids, attached = [], None, None
        for index, group in enumerate(capacity.groups):
            lengths = group.num_entries(plan.context_lens, plan.attached_lens)
            if not isinstance(group, Cross):
                slots = tensor(slots_of(plan, index, capacity))
            else:
                slots = torch.full_like(positions, -1)
                if len(plan.attached_ids):
                    attached_ids, attached = tensor(plan.attached_ids), self._attached(plan, index)
            tables = tensor(plan.table_starts[index])
            longest = (longest_query, int(lengths.max()))
            batches.append(
                Batch(
                    positions, slots, starts, tensor(lengths), block_ids, tables, *longest, turning
                )
            )
        step = DeviceStep(token_ids, batches, tensor(plan.scored_rows), attached_ids, attached)
        return self._with_images(step, plan) if len(plan.image_tokens) else step

    def resolve(self, token_ids: Tensor, last_sampled: Tensor | None) -> Tensor:
        """Fill in the tokens that only rank 0's device knows."""
        if self.rank.collective.rank == 0:
            assert last_sampled is not None
            sampled = last_sampled[(-1 - token_ids).clamp(min=0)].int()
            token_ids = torch.where(token_ids < 0, sampled, token_ids)
        else:
            token_ids = torch.empty_like(token_ids)
        return self.rank.collective.broadcast(token_ids)

    def _with_images(self, step: DeviceStep, plan: StepPlan) -> DeviceStep:
        rank, tower = self.rank, self.rank.blueprint.tower
        assert tower is not None
        slots = self.tensor(plan.image_tokens[:, 1].copy())
        features = step_features(slots, rank.model.tower, tower, rank.kernels, rank.collective)
        spare = rank.capacity.max_model_len
        return with_images(step, plan, features, tower.traits, spare, self.tensor)

    def _attached(self, plan: StepPlan, group: int) -> Batch:
        lengths = np.diff(plan.attached_starts)
        encoded = lengths > 0
        lengths, tables = lengths[encoded], plan.table_starts[group][encoded]
        starts = np.append(plan.attached_starts[:-1][encoded], len(plan.attached_ids)).astype(
            np.int32
        )
        positions = np.arange(starts[-1], dtype=np.int32) - starts[:-1].repeat(lengths)
        slots = _slots(positions, starts, plan.block_ids, tables, self.rank.capacity.block_size)
        tensor, longest = self.tensor, int(lengths.max())
        places = (tensor(positions), tensor(slots), tensor(starts), tensor(lengths))
        return Batch(*places, tensor(plan.block_ids), tensor(tables), longest, longest)
