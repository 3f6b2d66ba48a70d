"""One stage of a fused decoder, as a model that reads and writes buffers of its own.

So it is rehearsed, captured and checked alone, as a whole model is. Stages meet only in real steps.
"""

from dataclasses import replace

import torch
from torch import Tensor

from shoal.engine.plan import Capacity, StepPlan
from shoal.worker.kernels.interface import Kernels
from shoal.worker.models.fused import FusedBlueprint, FusedDecoder
from shoal.worker.models.interface import DeviceStep, TwoStageModel


class StageModel(TwoStageModel):
    """Its `logits` are just hidden states, for checks. The real ones come from `project`."""

    def __init__(self, decoder: FusedDecoder, blueprint: FusedBlueprint, kernels: Kernels) -> None:
        self._decoder, self._kernels, self._layers = decoder, kernels, decoder.run.layers
        self.is_first, self._is_last = not self._layers.start, decoder.run is blueprint.runs[-1]
        self._width = blueprint.hidden
        # An image's deeper features are added after each of the model's first layers.
        self._deep_layers = blueprint.tower.traits.deep_layers if blueprint.tower else 0
        self._deeper: Tensor | None = None

    def attach(self, pool: Tensor, capacity: Capacity) -> None:
        self._decoder.attach(pool, capacity)
        with torch.inference_mode(False):  # steps write them in any mode
            self._outbox = self._empty(capacity.max_batch_tokens)
            if not self.is_first:  # trial steps need something to work on
                numbers = torch.arange(self._outbox.numel(), device="cpu").sin()
                self._inbox = numbers.view(self._outbox.shape).to(self._outbox)
                self._decoder.layer_inputs.fill_(1)

    def states(self, step: DeviceStep) -> Tensor:
        if self.is_first:
            hidden, self._deeper = self._decoder.embed(step), step.batches[0].additions
        else:
            hidden = self._inbox[: len(step.token_ids)].clone()
            if step.images:
                own = None if self._deeper is None else self._deeper[self._layers.start :]
                step = replace(step, batches=[replace(b, additions=own) for b in step.batches])
        hidden = self._decoder.run_layers(hidden, step)
        self._outbox[: len(hidden)] = hidden
        return hidden if self._is_last else hidden[step.scored_rows]

    def logits(self, states: Tensor) -> Tensor:
        return states.float()

    def incoming(self, plan: StepPlan) -> list[Tensor]:
        """Room for what the stage before this one gives."""
        tokens, self._deeper = len(plan.token_ids), None
        if self._needs_deeper(plan, self._layers.start):
            self._deeper = self._empty(self._deep_layers, tokens)
        both = self._inbox[:tokens], self._decoder.layer_inputs[:tokens]
        return [each for each in (*both, self._deeper) if each is not None and each.numel()]

    def outgoing(self, plan: StepPlan) -> list[Tensor]:
        if self._is_last:
            return [self._outbox[: _returned_rows(plan)]]
        tokens = len(plan.token_ids)
        deeper = self._deeper if self._needs_deeper(plan, self._layers.stop) else None
        both = self._outbox[:tokens], self._decoder.layer_inputs[:tokens]
        return [each for each in (*both, deeper) if each is not None and each.numel()]

    def returning(self, plan: StepPlan) -> Tensor:
        """On the first stage, room for what the last one gives back."""
        return self._empty(_returned_rows(plan))

    def project(self, states: Tensor) -> Tensor | None:
        return self._decoder.logits(states)

    def _needs_deeper(self, plan: StepPlan, first_layer: int) -> bool:
        return len(plan.image_tokens) > 0 and first_layer < self._deep_layers

    def _empty(self, *rows: int) -> Tensor:
        kernels = self._kernels
        shape = (*rows, self._width)
        return torch.empty(shape, dtype=kernels.activation_dtype, device=kernels.device)


def _returned_rows(plan: StepPlan) -> int:
    """One at least, so that the first stage learns of every step's end."""
    return max(len(plan.scored_rows), 1)
