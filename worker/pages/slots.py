"""One rank's blocks in host memory, and the copies between those and its pool."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.worker.devices.cpu import Device

Move = tuple[bool, int, int]  # whether it is into the pool, the block, and the slot


class HostSlots:
    def __init__(self, pool: Tensor, count: int, device: Device) -> None:
        self.count = count
        self._pool, self._device, self._lane = pool, device, device.copy_lane()

    @cached_property
    def memory(self) -> Tensor:
        """[slots, planes, bytes]. It is taken when it is first needed."""
        planes, _, width = self._pool.shape
        with torch.inference_mode(False):
            return self._device.allocate_on_host((self.count, planes, width))

    def copy(self, moves: Sequence[Move]) -> None:
        with self._lane.copying():
            for is_inward, block, slot in moves:
                own, on_host = self._pool[:, block], self.memory[slot]
                target, source = (own, on_host) if is_inward else (on_host, own)
                target.copy_(source, non_blocking=True)

    def fence(self) -> None:
        self._lane.fence()

    def read(self, slots: Sequence[int]) -> NDArray[np.uint8]:
        self._lane.wait()
        blocks: NDArray[np.uint8] = self.memory.numpy()[slots]
        return blocks.reshape(-1)

    def write(self, slots: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._lane.wait()
        self.memory.numpy()[slots] = data.reshape(len(slots), *self.memory.shape[1:])
