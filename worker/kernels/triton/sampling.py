"""Top-p without a sort, and a draw without a running sum over the whole vocabulary.

One program takes one row. As in `SamplingOps`, weights are whole numbers, so that their sums are
exact in any order.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.engine.sampling.ops import Filter, SamplingOps, to_device
from shoal.worker.kernels.triton.shapes import power_of_two

LARGEST_CHUNK = 8192
WEIGHT_OF_PEAK = tl.constexpr(2.0**40)


@triton.jit
def _chunk(row, start, width, CHUNK: tl.constexpr):
    columns = start + tl.arange(0, CHUNK)
    return tl.load(row + columns, columns < width, float("-inf"))


@triton.jit
def _weights(scores, peak):
    weights = tl.exp(scores - peak) * WEIGHT_OF_PEAK
    return tl.where(weights > 0, weights, 0.0).to(tl.int64)  # a NaN weighs nothing


@triton.jit
def _peak(row, width, CHUNK: tl.constexpr):
    """The best score, and the first token whose score is NaN or +inf, or else `width`."""
    best = tl.full([CHUNK], float("-inf"), tl.float32)
    unsound = tl.full([CHUNK], 0, tl.int32) + width
    for start in range(0, width, CHUNK):
        scores = _chunk(row, start, width, CHUNK)
        sound = scores < float("inf")
        best = tl.where(sound, tl.maximum(best, scores), best)
        unsound = tl.where(sound, unsound, tl.minimum(unsound, start + tl.arange(0, CHUNK)))
    return tl.max(best, 0), tl.min(unsound, 0)


@triton.jit
def _mass_up_to(row, width, peak, ceiling, CHUNK: tl.constexpr):
    mass = tl.full([CHUNK], 0, tl.int64)
    for start in range(0, width, CHUNK):
        scores = _chunk(row, start, width, CHUNK)
        mass += tl.where(scores <= ceiling, _weights(scores, peak), 0)
    return tl.sum(mass, 0).to(tl.float64)


@triton.jit
def _in_order(bits):
    """Between a float32's bits and an integer that sorts as the float does, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _score_at(rank):
    return _in_order(rank.to(tl.int32)).to(tl.float32, bitcast=True)


# With an odd vocabulary, rows start at any alignment, and each would be compiled in mid-stream.
@triton.jit(do_not_specialize_on_alignment=["scores"])
def cut_kernel(scores, limits, width, CHUNK: tl.constexpr):
    """A row's limits are the mass that top-p may drop, and the logarithm of min-p."""
    row = scores + tl.program_id(0).to(tl.int64) * width
    droppable = tl.load(limits + 2 * tl.program_id(0))
    peak, unsound = _peak(row, width, CHUNK)
    if (unsound < width) | (peak == float("-inf")):
        return
    floor = peak + tl.load(limits + 2 * tl.program_id(0) + 1).to(tl.float32)
    if droppable > 0:  # bisect for the lowest score that cannot go with all those below it
        total = _mass_up_to(row, width, peak, peak, CHUNK)
        low = _in_order((peak - 30.0).to(tl.int32, bitcast=True)).to(tl.int64)  # weighs nothing
        high = _in_order(peak.to(tl.int32, bitcast=True)).to(tl.int64)
        while low < high:
            middle = (low + high) >> 1
            kept = _mass_up_to(row, width, peak, _score_at(middle), CHUNK) / total > droppable
            high = tl.where(kept, middle, high)
            low = tl.where(kept, low, middle + 1)
        floor = tl.maximum(floor, _score_at(high))
    for start in range(0, width, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        banned = (_chunk(row, start, width, CHUNK) < floor) & (columns < width)
        tl.store(row + columns, float("-inf"), banned)


@triton.jit(do_not_specialize_on_alignment=["scores"])
def draw_kernel(scores, uniforms, tokens, width, CHUNK: tl.constexpr):
    row = scores + tl.program_id(0).to(tl.int64) * width
    point = tl.load(uniforms + tl.program_id(0))
    peak, unsound = _peak(row, width, CHUNK)
    token = tl.where(unsound < width, unsound, 0)
    if (unsound == width) & (peak > float("-inf")):
        total = _mass_up_to(row, width, peak, peak, CHUNK)
        running = tl.full([], 0, tl.int64)
        before = running
        for start in range(0, width, CHUNK):  # find the last chunk to begin at or below the point
            passed = running.to(tl.float64) / total <= point
            token = tl.where(passed, start, token)
            before = tl.where(passed, running, before)
            running += tl.sum(_weights(_chunk(row, start, width, CHUNK), peak), 0)
        masses = before + tl.cumsum(_weights(_chunk(row, token, width, CHUNK), peak), 0)
        token += tl.sum((masses.to(tl.float64) / total <= point).to(tl.int32), 0)
    tl.store(tokens + tl.program_id(0), token.to(tl.int64))


class TritonSampling(SamplingOps):
    def warp(self, scores: Tensor, filters: Sequence[Filter]) -> None:
        super().warp(scores, [Filter(f.temperature, f.top_k) for f in filters])
        if any(f.top_p < 1 or f.min_p > 0 for f in filters):
            limits = [(1 - f.top_p, math.log(f.min_p) if f.min_p else -math.inf) for f in filters]
            table = to_device(limits, torch.float64, scores.device)
            cut_kernel[(len(filters),)](scores, table, **_row_shape(scores))

    def draw(self, scores: Tensor, uniforms: Sequence[float]) -> Tensor:
        points = to_device(uniforms, torch.float64, scores.device)
        tokens = scores.new_empty(len(uniforms), dtype=torch.int64)
        draw_kernel[(len(uniforms),)](scores, points, tokens, **_row_shape(scores))
        return tokens


def _row_shape(scores: Tensor) -> dict[str, int]:
    if not scores.is_contiguous() or scores.dtype != torch.float32:
        raise ValueError("scores must be contiguous float32")
    chunk = min(power_of_two(scores.shape[1]), LARGEST_CHUNK)
    return {"width": scores.shape[1], "CHUNK": chunk, "num_warps": max(1, chunk // 512)}
