"""Sends the steps in which some sequence has an adapter down a way of their own."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shoal.engine.plan import StepPlan
from shoal.worker.devices.capture import GraphFault
from shoal.worker.devices.executor import Executor, LoadedRank
from shoal.worker.devices.graphs import Capture, GraphExecutor, Work
from shoal.worker.devices.rehearsal import largest_plans, run_alone
from shoal.worker.kernels.low_rank.bank import RowSlots

logger = logging.getLogger("shoal")

_ALIGNMENT = 4  # slots; Triton compiles for whether a pointer has 16 bytes of it


def expects_adapters(rank: LoadedRank) -> bool:
    blueprint, settings = rank.blueprint, rank.blueprint.settings
    takes_them = blueprint.takes_adapters and blueprint.generates and not rank.model.role
    return bool(settings.adapters and settings.max_adapters and takes_them)


class AdaptedExecutor:
    """Tells the kernels each row's adapter while the step runs. It has graphs of its own."""

    def __init__(self, plain: Executor) -> None:
        self._plain = self._adapted = plain
        if isinstance(plain, GraphExecutor):
            self._adapted = plain.twin(_CaptureAtFirstUse(plain.capture))
        self._bank = plain.rank.kernels.adapters
        self._fixed: Tensor | None = None  # where graphs read the slots
        if expects_adapters(plain.rank):
            self._rehearse(plain.rank)

    def __call__(self, plan: StepPlan, last_sampled: Tensor | None = None) -> Tensor | None:
        if not len(plan.adapter_slots):
            return self._plain(plan, last_sampled)
        self._bank.select(self._row_slots(plan))
        try:
            return self._adapted(plan, last_sampled)
        finally:
            self._bank.select(None)

    def _rehearse(self, rank: LoadedRank) -> None:
        """Compile and try the kernels now, so that the first request pauses no stream for it."""
        plan = next(largest_plans(rank.capacity, rank.blueprint.vocab_size))
        self._bank.open(rank.blueprint.settings.max_adapters)
        none = np.full(len(plan.context_lens), -1, np.int32)
        self._bank.select(self._row_slots(replace(plan, adapter_slots=none)))
        try:
            run_alone(rank, plan)
        finally:
            self._bank.select(None)

    def _row_slots(self, plan: StepPlan) -> RowSlots:
        tokens = plan.adapter_slots.repeat(np.diff(plan.query_starts))
        scored = tokens[plan.scored_rows]
        upload = self._adapted.tensor
        if not isinstance(self._adapted, GraphExecutor):
            return RowSlots(upload(tokens), upload(scored))
        most = self._adapted.rank.capacity.max_batch_tokens
        padded = np.full((2, most + -most % _ALIGNMENT), -1, np.int32)
        padded[0, : len(tokens)], padded[1, : len(scored)] = tokens, scored
        with torch.inference_mode(False):  # any thread may write it later, in any mode
            sent = upload(padded)
            self._fixed = sent if self._fixed is None else self._fixed.copy_(sent)
        return RowSlots(*self._fixed)


class _CaptureAtFirstUse:
    """So a server that never sees an adapter spends nothing on them.

    A capture begins with a plain run, and here that is the step itself.
    """

    def __init__(self, capture: Capture) -> None:
        self._capture: Capture | None = capture

    def __call__(self, work: Work) -> Work:
        replay: Work | None = None

        def run() -> None:
            nonlocal replay
            if replay or self._capture is None:
                (replay or work)()
                return
            try:
                replay = self._capture(work)
            except GraphFault as fault:
                self._capture = None
                logger.warning("steps with adapters run without CUDA graphs: %s", fault)

        return run
