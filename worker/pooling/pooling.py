"""One vector for each text, from its tokens' states. No text's sums depend on another's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.engine.pooling.marks import NOT_POOLED
from shoal.engine.pooling.recipe import PoolingMode
from shoal.worker.kernels.operands import Batch


def pool(modes: Sequence[PoolingMode], states: Tensor, marked_ids: Tensor, texts: Batch) -> Tensor:
    """Float32 [texts, modes * hidden]."""
    states, counts = states.float(), (marked_ids & NOT_POOLED == 0).float()
    starts, ends = texts.query_starts[:-1], texts.query_starts[1:]
    rows = torch.arange(len(states), dtype=starts.dtype, device=states.device)

    def weighted(values: Tensor, weights: Tensor) -> Tensor:
        return F.embedding_bag(rows, values, starts, mode="sum", per_sample_weights=weights)

    def total(weights: Tensor) -> Tensor:
        return weighted(torch.ones_like(weights)[:, None], weights)

    def of(mode: PoolingMode) -> Tensor:
        if mode == "cls":
            first = ends - total(counts)[:, 0].int()
            return states[torch.where(first < ends, first, starts)]
        if mode == "lasttoken":
            return states[ends - 1] * counts[ends - 1, None]
        if mode == "max":
            counted = states.masked_fill(counts[:, None] == 0, -torch.inf)
            return F.embedding_bag(rows, counted, starts, mode="max")
        weights = counts * (texts.positions + 1) if mode == "weightedmean" else counts
        divisor = total(weights).clamp(min=1e-9)
        if mode == "mean_sqrt_len_tokens":
            divisor = divisor.sqrt()
        return weighted(states, weights) / divisor

    return torch.cat([of(mode) for mode in modes], 1)
