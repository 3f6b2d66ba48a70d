"""One rank's part in the steps that flow through a pipeline.

The stages form a ring. The first embeds a step's tokens and runs its layers as soon as it is told,
so every rank touches its pool in the order of rank 0's commands. The last gives back the states of
the scored rows, and the first turns those into logits when the engine asks for them.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.engine.plan import StepPlan
from shoal.worker.collectives.relays import Relay
from shoal.worker.devices.cpu import Device, Execute
from shoal.worker.devices.executor import Executor, LoadedRank
from shoal.worker.kernels.low_rank.bank import RowSlots
from shoal.worker.models.pipeline_stage import StageModel


class _Sent(NamedTuple):
    number: int
    plan: StepPlan
    states: Tensor  # filled once it is back


class StageSteps:
    def __init__(self, rank: LoadedRank, device: Device, relay: Relay, execute: Execute) -> None:
        assert isinstance(rank.model, StageModel)
        self._rank, self._model, self._device = rank, rank.model, device
        self._relay, self._execute = relay, execute
        self._out: deque[_Sent] = deque()
        self._back: deque[_Sent] = deque()
        self.num_launched = 0

    def launch(self, plan: StepPlan, last_sampled: Tensor | None = None) -> None:
        model, relay = self._model, self._relay
        self.num_launched += 1
        with self._device.stepping(self._rank):
            for room in () if model.is_first else model.incoming(plan):
                relay.receive(room)
            self._execute(plan, last_sampled)
            if model.is_first:
                if len(self._out) >= relay.room:
                    self._take_back()
                self._out.append(_Sent(self.num_launched, plan, model.returning(plan)))
            for tensor in model.outgoing(plan):
                relay.send(tensor)

    def finish(self, number: int) -> Tensor | None:
        """On the first stage. Earlier steps that are unfinished were a stopped engine's."""
        with self._device.stepping(self._rank):
            while True:
                if not self._back:
                    self._take_back()
                if (sent := self._back.popleft()).number == number:
                    return self._project(sent.plan, sent.states[: len(sent.plan.scored_rows)])

    @torch.inference_mode()
    def catch_up(self) -> None:
        """Before any wait for a later stage, whose GPU may be waiting to give a step back."""
        with self._device.stepping(self._rank):
            while self._out:
                self._take_back()

    def _take_back(self) -> None:
        self._relay.receive(self._out[0].states)
        self._back.append(self._out.popleft())

    def _project(self, plan: StepPlan, states: Tensor) -> Tensor | None:
        if not (len(plan.adapter_slots) and len(states)):
            return self._model.project(states)
        slots = plan.adapter_slots.repeat(np.diff(plan.query_starts))[plan.scored_rows]
        bank, scored = self._rank.kernels.adapters, Executor(self._rank).tensor(slots)
        bank.select(RowSlots(scored, scored))
        try:
            return self._model.project(states)
        finally:
            bank.select(None)
