"""The forward pass of a mixture's experts, of which each rank holds some."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.formats.interface import Patchwork
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.low_rank.sites import Origin
from shoal.worker.kernels.operands import ExpertWeight
from shoal.worker.kernels.routing import RoutingRule

Activate = Callable[[Tensor], Tensor]
Projections = tuple[Sequence[ExpertWeight], Sequence[ExpertWeight]]  # of each expert: up, and down


class Experts:
    """One expert after another, each on just its tokens. It waits for the device to count them."""

    def __init__(
        self,
        own: range,
        weights: Projections,
        activate: Activate,
        kernels: Kernels,
        collective: Collective,
    ) -> None:
        self._own, self._activate = own, activate
        self._kernels, self._collective = kernels, collective
        self._pack(weights)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.to(self._kernels.activation_dtype)
        result = self._mix(x, top_k_index, top_k_weights)
        return self._collective.all_reduce(result).to(hidden_states.dtype)

    def _pack(self, weights: Projections) -> None:
        self._ups, self._downs = (
            [self._kernels.pack(expert.matrices[0], expert.bias) for expert in projection]
            for projection in weights
        )

    def adapt(self, up: Origin, down: Origin) -> None:
        """Let adapters change them. The origins count experts from this rank's first."""
        attach = self._kernels.adapters.attach
        self._ups, self._downs = (
            [attach(linear, origin.of_expert(index)) for index, linear in enumerate(linears)]
            for linears, origin in ((self._ups, up), (self._downs, down))
        )

    def _mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        counts = experts.bincount().tolist()
        tokens = (order // chosen.shape[-1]).split(counts)
        shares = weights.flatten()[order, None].split(counts)
        linear, result = self._kernels.project, torch.zeros_like(x)
        for expert, up, down in zip(self._own, self._ups, self._downs, strict=True):
            if expert < len(counts) and counts[expert]:
                with self._kernels.adapters.only(tokens[expert]):
                    y = linear(self._activate(linear(x[tokens[expert]], up)).contiguous(), down)
                result.index_add_(0, tokens[expert], (y * shares[expert]).to(x.dtype))
        return result


class GroupedExperts(Experts):
    """Two grouped products, which never wait. Another rank's expert becomes one with no weight."""

    @staticmethod
    def suits(weights: Projections, kernels: Kernels) -> bool:
        """Where waiting costs nothing, skipping other ranks' experts is the faster way."""
        is_whole = not any(isinstance(each.matrices[0], Patchwork) for each in chain(*weights))
        formats = [{each.matrices[0].format for each in projection} for projection in weights]
        return kernels.capturable and is_whole and all(len(own) == 1 for own in formats)

    def _pack(self, weights: Projections) -> None:
        kernels, count = self._kernels, len(self._own)
        self._up, self._down = (kernels.pack_experts(count, each) for each in weights)
        self._votes = torch.eye(count, dtype=torch.float32, device=kernels.device)
        self._best = RoutingRule(routed=count, chosen=1)

    def adapt(self, up: Origin, down: Origin) -> None:
        attach = self._kernels.adapters.attach_stack
        self._up, self._down = attach(self._up, up), attach(self._down, down)

    def _mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        kernels, wanted = self._kernels, chosen - self._own.start
        local = wanted.clamp(0, len(self._own) - 1)
        # The kernels multiply only by a choice that they have made, so each slot votes for its own.
        choice = kernels.choose(self._votes[local.flatten()], self._best)
        choice = replace(choice, experts=choice.experts.view(chosen.shape))
        inner = self._activate(kernels.project_grouped(x, self._up, choice)).to(x.dtype)
        rows = kernels.project_grouped(inner, self._down, choice)
        return kernels.mix(rows, weights.float() * (local == wanted))
