"""The two things that a head does, each as a model that runs plans of one cache group."""

from dataclasses import replace

import torch
from torch import Tensor

from shoal.engine.plan import Capacity
from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.bodies import Attention
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.latent import LatentAttention
from shoal.worker.models.heads.interface import HeadLayer
from shoal.worker.models.interface import DeviceStep, Model
from shoal.worker.models.sublayers.interface import PoolPlaces

# The most sequences that draft in one step. A device with more has no time to spare for drafts.
_MAX_DRAFTING = 64


class PlacedHead:
    """States pass from the model to `store`, and on to each `draft`, through two fixed buffers."""

    def __init__(
        self,
        layer: HeadLayer,
        places: PoolPlaces,
        capacity: Capacity,
        tapped_width: int,
        hidden: int,
        kernels: Kernels,
        collective: Collective,
    ) -> None:
        self._layer, self._kernels, self._collective = layer, kernels, collective
        attention, self._mlp = layer.attention(places), layer.mlp(places)
        assert isinstance(attention, Attention | LatentAttention)
        self.group, self._attention = attention.group, replace(attention, group=0)
        rows = min(capacity.max_scored_rows, _MAX_DRAFTING)
        self.capacity = replace(
            capacity, groups=(capacity.groups[self.group],), max_scored_rows=rows
        )
        with torch.inference_mode(False):  # any thread may write them later, in any mode
            self.tapped, self._carried = (
                torch.zeros(shape, dtype=kernels.activation_dtype, device=kernels.device)
                for shape in ((capacity.max_batch_tokens, tapped_width), (rows, hidden))
            )

    def store(self, step: DeviceStep) -> None:
        """Write the KV of the model's last step, given the token that followed each of its rows.

        One layer's KV depends on its inputs alone, so nothing attends and the MLP does not run.
        The scored rows, in any order, are those that drafts will start from.
        """
        states = self._layer.fuse(self.tapped[: len(step.token_ids)])
        if count := len(step.scored_rows):
            self._carried[:count] = states[step.scored_rows]
        _, x = self._layer.enter(step.token_ids, states)
        self._attention.store(x, step.batches, self._kernels, self._collective)

    def draft(self, step: DeviceStep) -> Tensor | None:
        """Row i goes on from scored row i of the call before."""
        layer, kernels = self._layer, self._kernels
        context = (step.batches, kernels, self._collective)
        residual, x = layer.enter(step.token_ids, self._carried[: len(step.token_ids)])
        x = kernels.add_rms_norm(residual, self._attention(x, *context), layer.mlp_norm)
        normed = kernels.add_rms_norm(residual, self._mlp(x, *context), layer.final_norm)
        states = normed if layer.feeds_back_normed else residual
        # A graph's padding takes row 0's states, and so its own cannot grow without bound.
        self._carried[: len(step.scored_rows)] = states[step.scored_rows]
        return layer.logits(normed)

    def forget_states(self) -> None:
        self._carried.zero_()


class HeadPass(Model):
    role = " of the draft head"

    def __init__(self, head: PlacedHead) -> None:
        self._head = head

    def attach(self, pool: Tensor, capacity: Capacity) -> None:
        """The decoder has placed the head already."""

    def reset(self) -> None:
        self._head.forget_states()


class StorePass(HeadPass):
    capturable = False  # it is a few launches, which are not worth a graph for every size of step

    def forward(self, step: DeviceStep) -> None:
        self._head.store(step)


class DraftPass(HeadPass):
    def forward(self, step: DeviceStep) -> Tensor | None:
        return self._head.draft(step)
