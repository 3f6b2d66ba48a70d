"""Latent attention: each head's keys and values are linear in one vector that all heads share.

They are never formed. A query is taken into the latent's space, and what it gathers there is taken
back out. Prompts go the same way as decodes, as the other way would round differently.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.worker.collectives.interface import Collective
from shoal.worker.kernels.bodies import Merge
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.operands import (
    AttentionSpec,
    Batch,
    ExpertStack,
    LatentRotation,
    LayerCache,
    Linear,
    Norm,
)


@dataclass(frozen=True, slots=True)
class LatentAttention:
    opening: Linear  # the queries, or their low-rank form; then the latent and the rotary key
    query_up: tuple[Norm, Linear] | None  # from that form
    into_latent: ExpertStack  # a matrix for each head, from the part that does not turn
    out_of_latent: ExpertStack
    rotation: LatentRotation
    spec: AttentionSpec
    cache: LayerCache
    group: int
    output: Merge

    def __call__(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        batch, tokens, heads = batches[self.group], len(x), self.into_latent.count
        queries = self.store(x, batches, kernels, collective)
        gathered = kernels.attend(queries, self.cache, self.spec, batch)
        each = kernels.choose_all(tokens, heads)
        values = kernels.project_grouped(gathered.flatten(0, 1), self.out_of_latent, each)
        return self.output(values.view(tokens, -1), kernels, collective)

    def store(
        self, x: Tensor, batches: Sequence[Batch], kernels: Kernels, collective: Collective
    ) -> Tensor:
        """Write the tokens' latents, and return their queries in the latent's space."""
        batch, tokens, heads = batches[self.group], len(x), self.into_latent.count
        queries, keys = kernels.project(x, self.opening).tensor_split([-self.spec.head_dim], 1)
        if self.query_up:
            norm, up = self.query_up
            queries = kernels.project(kernels.add_rms_norm(queries, None, norm), up)
        by_head, each = torch.unflatten(queries, 1, (heads, -1)), kernels.choose_all(tokens, heads)
        still, turning = by_head.tensor_split([self.into_latent.linear.in_features], 2)
        absorbed = kernels.project_grouped(still.flatten(0, 1), self.into_latent, each)
        return kernels.rotate_and_write_latent(
            absorbed.view(tokens, heads, -1), turning, keys, self.rotation, self.cache, batch
        )
