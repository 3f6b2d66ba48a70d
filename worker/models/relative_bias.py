"""T5's and MPNet's positions: a learned bias on attention's scores, by the key's distance."""

import math

import torch
from torch import Tensor


def bias_by_distance(table: Tensor, buckets: int, reach: int, *, both_ways: bool) -> Tensor:
    """An `AttentionSpec.relative_bias`, from a [buckets, heads] table.

    Near keys have a bucket each, and far ones share buckets that widen geometrically.
    """
    offsets = torch.arange(-reach, reach + 1, device="cpu")
    count = buckets // 2 if both_ways else buckets
    distances = offsets.abs() if both_ways else (-offsets).clamp(min=0)
    exact = count // 2
    far = (distances.clamp(min=1) / exact).log() / math.log(reach / exact) * (count - exact)
    index = torch.where(distances < exact, distances, (exact + far.long()).clamp(max=count - 1))
    if both_ways:
        index += count * (offsets > 0)
    return table[index].T.float().contiguous()
