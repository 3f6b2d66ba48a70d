"""What rank 0 tells the others. Every rank runs each command, in the same order.

To add one, subclass `RankCommand` and list it in `COMMANDS`. Ranks that must compare results do so
through their collective.
"""

import math
from dataclasses import fields
from typing import Self

import msgspec
import numpy as np
import torch

from shoal.engine.plan import StepPlan
from shoal.worker.devices.cpu import Execute
from shoal.worker.pages.slots import Move
from shoal.worker.ranks.rank import Rank

_PLAN_FIELDS = [field.name for field in fields(StepPlan)]


class RankCommand(msgspec.Struct, array_like=True, frozen=True, tag=True):
    def run(self, rank: Rank) -> None:
        raise NotImplementedError


class RunStep(RankCommand, frozen=True):
    numbers: bytearray  # int32: each array's rows and columns (-1 for a vector), then all elements

    @classmethod
    def of(cls, plan: StepPlan) -> Self:
        arrays = [getattr(plan, name) for name in _PLAN_FIELDS]
        shapes = [length for array in arrays for length in (*array.shape, -1)[:2]]
        joined = np.concatenate([shapes, *arrays], axis=None, dtype=np.int32, casting="unsafe")
        return cls(bytearray(joined))

    def plan(self) -> StepPlan:
        numbers = np.frombuffer(self.numbers, np.int32)
        start, arrays = 2 * len(_PLAN_FIELDS), []
        for rows, columns in numbers[:start].reshape(-1, 2).tolist():
            shape = (rows,) if columns < 0 else (rows, columns)
            arrays.append(numbers[start : (start := start + math.prod(shape))].reshape(shape))
        return StepPlan(*arrays)

    def run(self, rank: Rank) -> None:
        with torch.inference_mode():
            self.executor(rank)(self.plan(), None)

    @staticmethod
    def executor(rank: Rank) -> Execute:
        return rank.execute


class FinishStep(RankCommand, frozen=True):
    """For the first stage of a pipeline, where `RunStep` only launches one."""

    number: int

    def run(self, rank: Rank) -> None:
        with torch.inference_mode():
            rank.stage_steps().finish(self.number)


class StoreForHead(RunStep, frozen=True):
    @staticmethod
    def executor(rank: Rank) -> Execute:
        return rank.draft_head().store


class DraftWithHead(RunStep, frozen=True):
    @staticmethod
    def executor(rank: Rank) -> Execute:
        return rank.draft_head().draft


class PutAdapter(RankCommand, frozen=True):
    slot: int
    part: bytes

    def run(self, rank: Rank) -> None:
        rank.catch_up()
        rank.adapters.put(self.slot, self.part)


class DropAdapter(RankCommand, frozen=True):
    slot: int

    def run(self, rank: Rank) -> None:
        rank.adapters.drop(self.slot)


class CopyBlocks(RankCommand, frozen=True):
    """Between the pool and host memory. Later steps wait for `awaited` and for all before those."""

    awaited: list[Move] | None
    others: list[Move]

    def run(self, rank: Rank) -> None:
        if self.awaited is not None:
            rank.slots.copy(self.awaited)
            rank.slots.fence()
        rank.slots.copy(self.others)


class SendSlots(RankCommand, frozen=True):
    """For followers, which answer with the bytes."""

    slots: list[int]

    def run(self, rank: Rank) -> None:
        rank.catch_up()
        [leader] = rank.everyone.links
        leader.send(rank.slots.read(self.slots).tobytes(), rank.everyone.timeout_s)


class WriteSlots(RankCommand, frozen=True):
    slots: list[int]
    data: bytes

    def run(self, rank: Rank) -> None:
        rank.catch_up()
        rank.slots.write(self.slots, np.frombuffer(self.data, np.uint8))


_OF_SLOTS = CopyBlocks | SendSlots | WriteSlots
_OF_STEPS = RunStep | FinishStep | StoreForHead | DraftWithHead
COMMANDS = _OF_SLOTS | _OF_STEPS | PutAdapter | DropAdapter


class Unload(msgspec.Struct, array_like=True, frozen=True, tag=True):
    """This and `Load` replace the `Rank` itself, so they are no `RankCommand`."""


class Load(msgspec.Struct, array_like=True, frozen=True, tag=True):
    leader_spec: str  # as JSON


Order = RankCommand | Unload | Load

encode_command = msgspec.msgpack.Encoder().encode
decode_command = msgspec.msgpack.Decoder(COMMANDS | Unload | Load).decode
