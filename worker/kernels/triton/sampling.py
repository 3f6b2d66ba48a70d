"""Sampling without a sort, or a running sum over the whole vocabulary.

As in `SamplingOps`, weights are whole numbers, so that their sums are exact in any order.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from shoal.engine.sampling.ops import USUAL_TOP_K, Filter, SamplingOps, to_device
from shoal.worker.kernels.triton import cutting
from shoal.worker.kernels.triton.cutting import load_chunk, weigh
from shoal.worker.kernels.triton.shapes import ceil_div, power_of_two

LARGEST_CHUNK = 8192
MASK_CHUNK = 4096


@triton.jit
def _peak(row, width, CHUNK: tl.constexpr):
    """The best score, and the first token whose score is NaN or +inf, or else `width`."""
    best = tl.full([CHUNK], float("-inf"), tl.float32)
    unsound = tl.full([CHUNK], 0, tl.int32) + width
    for start in range(0, width, CHUNK):
        scores = load_chunk(row, start, width, CHUNK)
        sound = scores < float("inf")
        best = tl.where(sound, tl.maximum(best, scores), best)
        unsound = tl.where(sound, unsound, tl.minimum(unsound, start + tl.arange(0, CHUNK)))
    return tl.max(best, 0), tl.min(unsound, 0)


@triton.jit
def _mass(row, width, peak, CHUNK: tl.constexpr):
    mass = tl.full([CHUNK], 0, tl.int64)
    for start in range(0, width, CHUNK):
        mass += weigh(load_chunk(row, start, width, CHUNK), peak)
    return tl.sum(mass, 0).to(tl.float64)


# With an odd vocabulary, rows start at any alignment, and each would be compiled in mid-stream.
@triton.jit(do_not_specialize_on_alignment=["scores"])
def draw_kernel(scores, uniforms, tokens, width, CHUNK: tl.constexpr):
    row = scores + tl.program_id(0).to(tl.int64) * width
    point = tl.load(uniforms + tl.program_id(0))
    peak, unsound = _peak(row, width, CHUNK)
    token = tl.where(unsound < width, unsound, 0)
    if (unsound == width) & (peak > float("-inf")):
        total = _mass(row, width, peak, CHUNK)
        running = tl.full([], 0, tl.int64)
        before = running
        for start in range(0, width, CHUNK):  # find the last chunk to begin at or below the point
            passed = running.to(tl.float64) / total <= point
            token = tl.where(passed, start, token)
            before = tl.where(passed, running, before)
            running += tl.sum(weigh(load_chunk(row, start, width, CHUNK), peak), 0)
        masses = before + tl.cumsum(weigh(load_chunk(row, token, width, CHUNK), peak), 0)
        token += tl.sum((masses.to(tl.float64) / total <= point).to(tl.int32), 0)
    tl.store(tokens + tl.program_id(0), token.to(tl.int64))


@triton.jit(do_not_specialize=["words"], do_not_specialize_on_alignment=["scores"])
def allow_kernel(scores, table, words, width, CHUNK: tl.constexpr):
    """A line of the table is the number of a row, and then the words of its mask."""
    line = table + tl.program_id(0).to(tl.int64) * (words + 1)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    bits = tl.load(line + 1 + columns // 32, columns < width, -1) >> (columns % 32)
    tl.store(scores + tl.load(line).to(tl.int64) * width + columns, float("-inf"), (bits & 1) == 0)


class TritonSampling(SamplingOps):
    def warp(self, scores: Tensor, filters: Sequence[Filter]) -> None:
        width = _width(scores)
        usual = [Filter(f.temperature, f.top_k * (f.top_k <= USUAL_TOP_K)) for f in filters]
        super().warp(scores, usual)
        beyond_top_k = [
            (width - f.top_k + 0.5) / width if USUAL_TOP_K < f.top_k < width else 0.0
            for f in filters
        ]
        if any(beyond_top_k):
            cutting.cut_by_count(scores, beyond_top_k)
        if any(f.top_p < 1 or f.min_p > 0 for f in filters):
            cutting.cut_by_mass(scores, [1 - f.top_p for f in filters], [f.min_p for f in filters])

    def keep_allowed(self, scores: Tensor, rows: Sequence[int], masks: NDArray[np.uint8]) -> None:
        width, words = _width(scores), masks.shape[1] // 4
        if 32 * words < width:
            raise ValueError("a mask must have a bit for every token")
        shape = (len(rows), 1 + words)
        staged = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=scores.is_cuda)
        lines = staged.numpy()
        lines[:, 0], lines[:, 1:] = rows, masks.view(np.int32)
        table = staged.to(scores.device, non_blocking=True)
        allow_kernel[len(rows), ceil_div(width, MASK_CHUNK)](
            scores, table, words, width, MASK_CHUNK
        )

    def draw(self, scores: Tensor, uniforms: Sequence[float]) -> Tensor:
        points = to_device(uniforms, torch.float64, scores.device)
        tokens = scores.new_empty(len(uniforms), dtype=torch.int64)
        width = _width(scores)
        chunk = min(power_of_two(width), LARGEST_CHUNK)
        draw_kernel[(len(uniforms),)](
            scores, points, tokens, width, chunk, num_warps=max(1, chunk // 512)
        )
        return tokens


def _width(scores: Tensor) -> int:
    if not scores.is_contiguous() or scores.dtype != torch.float32:
        raise ValueError("scores must be contiguous float32")
    return scores.shape[1]
