"""The row-wise arithmetic of sampling, in plain torch. A back end may subclass it for speed.

Scores are contiguous float32, [rows, vocabulary]. A row's result never depends on the other
rows, and nothing here waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BANNED = float("-inf")
USUAL_TOP_K = 256  # a row that keeps more is cut alone, so that it makes no other row sort


class Filter(NamedTuple):
    """transformers' warpers of the same names, applied in this order."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def to_device(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy a list or an array to a device without waiting for the work queued there."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def log_softmax(scores: Tensor) -> Tensor:
    """Of each row, with the same bits wherever the row stands."""
    width = scores.shape[1]
    if not scores.is_cuda or width % 4 == 0:
        return scores.log_softmax(1)
    # CUDA's order of summing depends on how a row is aligned.
    padded = torch.nn.functional.pad(scores, (0, -width % 4), value=BANNED)
    return padded.log_softmax(1)[:, :width].contiguous()


class SamplingOps:
    def warp(self, scores: Tensor, filters: Sequence[Filter]) -> None:
        """Apply one filter to each row, in place. Tokens that tie with the last one kept stay."""
        vocab_size = scores.shape[1]
        table = to_device(filters, torch.float64, scores.device)
        temperature, top_k, top_p, min_p = table.unsqueeze(2).unbind(1)
        scores.div_(temperature.float())
        if widest := min(max(f.top_k * (f.top_k <= USUAL_TOP_K) for f in filters), vocab_size):
            kth = scores.topk(widest).values.gather(1, top_k.long().clamp(1, widest) - 1)
            scores.masked_fill_((scores < kth) & (top_k > 0) & (top_k <= widest), BANNED)
        for row, wanted in enumerate(filters):
            if USUAL_TOP_K < wanted.top_k < vocab_size:
                kth = scores[row].topk(wanted.top_k, sorted=False).values.amin()
                scores[row].masked_fill_(scores[row] < kth, BANNED)
        if any(f.top_p < 1 for f in filters):
            ascending = scores.sort().values
            dropped = (running_mass(ascending) <= 1 - top_p).sum(1, keepdim=True)
            last_kept = ascending.gather(1, dropped.clamp(max=vocab_size - 1))
            scores.masked_fill_((scores < last_kept) & (top_p < 1), BANNED)
        if any(f.min_p > 0 for f in filters):
            floor = scores.amax(1, keepdim=True) + min_p.log().float()
            scores.masked_fill_(scores < floor, BANNED)

    def keep_allowed(self, scores: Tensor, rows: Sequence[int], masks: NDArray[np.uint8]) -> None:
        """Ban tokens in place. Row `rows[i]` keeps token t if bit t % 8 of `masks[i, t // 8]` is 1.

        The rows ascend. A mask has a whole number of 32-bit words, and may be wider than a row.
        """
        device = scores.device
        bits = to_device([1 << place for place in range(8)], torch.uint8, device)
        allowed = (to_device(masks, torch.uint8, device).unsqueeze(2) & bits).flatten(1)
        banned = allowed[:, : scores.shape[1]].logical_not()
        index = to_device(rows, torch.int64, device)
        scores.index_copy_(0, index, scores.index_select(0, index).masked_fill_(banned, BANNED))

    def argmax(self, scores: Tensor) -> Tensor:
        """Each row's first best token, int64. A NaN counts as best."""
        return scores.argmax(1)

    def draw(self, scores: Tensor, uniforms: Sequence[float]) -> Tensor:
        """Sample softmax(row) at a number in [0, 1): the first token whose running mass exceeds it.

        A banned token is never drawn from a sound row. From a row with a NaN, with +inf or with
        every token banned, the result is a token whose score is not finite.
        """
        mass = running_mass(scores)
        point = to_device(uniforms, torch.float64, scores.device).unsqueeze(1)
        tokens = (mass <= point).sum(1)
        return torch.where(scores.amax(1).isfinite(), tokens, scores.argmax(1))


def running_mass(scores: Tensor) -> Tensor:
    """Cumulative softmax, float64, ending at 1. Integer sums make it exact in any order."""
    weights = (scores - scores.amax(1, keepdim=True)).exp_().mul_(2.0**40).nan_to_num_(0.0)
    totals = weights.long().cumsum(1).double()
    return totals / totals[:, -1:]
