"""Bans the lowest scores of a row, up to a share of its mass (top-p) or of its tokens (top-k).

The lowest score that stays is found eleven bits at a time. Each pass adds the weights of the tokens
that have the bits found so far into a histogram of their next bits, with several programs to a
row. Tokens so light that they all go in any case are summed in registers, which leaves few atomics.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.engine.sampling.ops import to_device
from shoal.worker.kernels.triton.shapes import ceil_div, power_of_two

LARGEST_CHUNK = 2048
ENOUGH_PROGRAMS = 1024
WEIGHT_OF_PEAK = tl.constexpr(2.0**40)
PASSES, BITS, BINS = tl.constexpr(3), tl.constexpr(11), tl.constexpr(2048)
LEAST_PREFIX = tl.constexpr(-512)  # of an int32's first ten bits. No score has it, only a NaN.


@triton.jit
def load_chunk(row, start, width, CHUNK: tl.constexpr):
    columns = start + tl.arange(0, CHUNK)
    return tl.load(row + columns, columns < width, float("-inf"))


@triton.jit
def weigh(scores, peak):
    weights = tl.exp(scores - peak) * WEIGHT_OF_PEAK
    return tl.where(weights > 0, weights, 0.0).to(tl.int64)  # a NaN weighs nothing


@triton.jit
def _in_order(bits):
    """Between a float32's bits and an integer that sorts as the float does, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _prefix(scores, passes):
    """The bits that this many passes decide."""
    return _in_order(scores.to(tl.int32, bitcast=True)) >> (BITS * (PASSES - passes))


@triton.jit
def _search(histograms, passes, share, peak):
    """After some passes: the prefix of the lowest score that stays, and that of the next bin 0."""
    bins = tl.arange(0, BINS)
    total = tl.sum(tl.load(histograms + bins, passes > 0, 0), 0).to(tl.float64)
    found = tl.full([], LEAST_PREFIX, tl.int32)
    first, gone = found, tl.full([], 0, tl.int64)
    for done in range(passes):
        masses = tl.load(histograms + done * BINS + bins)
        goes = (gone + tl.cumsum(masses, 0)).to(tl.float64) / total <= share
        found = tl.minimum(first + tl.sum(goes.to(tl.int32), 0), _prefix(peak, done + 1))
        gone += tl.sum(tl.where(first + bins < found, masses, 0), 0)
        first = found << BITS
    return found, first


@triton.jit(do_not_specialize=["passes", "counting"], do_not_specialize_on_alignment=["scores"])
def histogram_kernel(
    scores, peaks, limits, histograms, width, passes, counting, CHUNK: tl.constexpr
):
    """The grid is (rows, programs of a row). `passes` have been made before this one."""
    index = tl.program_id(0).to(tl.int64)
    peak, share = tl.load(peaks + index), tl.load(limits + 3 * index)
    if not ((share > 0) & (tl.abs(peak) < float("inf"))):
        return
    own = histograms + index * (PASSES * BINS)
    _, first = _search(own, passes, share, peak)
    bar = peak + tl.load(limits + 3 * index + 1).to(tl.float32)
    light_mass = tl.full([CHUNK], 0, tl.int64)
    for start in range(tl.program_id(1) * CHUNK, width, tl.num_programs(1) * CHUNK):
        chunk = load_chunk(scores + index * width, start, width, CHUNK)
        real = start + tl.arange(0, CHUNK) < width
        weights = tl.where(counting != 0, real.to(tl.int64), weigh(chunk, peak))
        is_light = (chunk < bar) | (chunk == float("-inf"))
        light_mass += tl.where(is_light, weights, 0)
        bins = _prefix(chunk, passes + 1) - first
        counts = ~is_light & (bins >= 0) & (bins < BINS)
        tl.atomic_add(own + passes * BINS + bins, weights, counts, sem="relaxed")
    if passes == 0:
        tl.atomic_add(own, tl.sum(light_mass, 0), sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["scores"])
def cut_kernel(scores, peaks, limits, histograms, width, CHUNK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    peak, share = tl.load(peaks + index), tl.load(limits + 3 * index)
    floor = peak + tl.load(limits + 3 * index + 2).to(tl.float32)
    if not (((share > 0) | (floor > float("-inf"))) & (tl.abs(peak) < float("inf"))):
        return
    if share > 0:
        found, _ = _search(histograms + index * (PASSES * BINS), PASSES, share, peak)
        lowest = _in_order(found).to(tl.float32, bitcast=True)  # NaN, if only banned tokens go
        floor = tl.where(lowest > floor, lowest, floor)
    row = scores + index * width
    for start in range(tl.program_id(1) * CHUNK, width, tl.num_programs(1) * CHUNK):
        chunk = load_chunk(row, start, width, CHUNK)
        banned = (chunk < floor) & (chunk > float("-inf"))
        tl.store(row + start + tl.arange(0, CHUNK), float("-inf"), banned)


def cut_by_mass(scores: Tensor, shares: Sequence[float], min_ps: Sequence[float]) -> None:
    """A light token weighs so little that a whole row of them is half of what may go."""
    width = scores.shape[1]
    pairs = zip(shares, min_ps, strict=True)
    _cut(scores, [(s, _log(s / (2 * width)), _log(min_p)) for s, min_p in pairs], counting=False)


def cut_by_count(scores: Tensor, shares: Sequence[float]) -> None:
    _cut(scores, [(share, -math.inf, -math.inf) for share in shares], counting=True)


def _cut(scores: Tensor, limits: Sequence[tuple[float, float, float]], counting: bool) -> None:
    """A row's limits are the share that may go, and how far below its peak tokens are light and
    are banned. A row with NaN or +inf is left as it is."""
    (rows, width), table = scores.shape, to_device(limits, torch.float64, scores.device)
    chunk = min(power_of_two(width), LARGEST_CHUNK)
    grid = (rows, min(ceil_div(width, chunk), ceil_div(ENOUGH_PROGRAMS, rows)))
    histograms = scores.new_zeros((rows, PASSES.value, BINS.value), dtype=torch.int64)
    common = (scores, scores.amax(1), table, histograms, width)
    if any(share for share, *_ in limits):
        for passes in range(PASSES.value):
            histogram_kernel[grid](*common, passes, int(counting), chunk, num_warps=8)
    cut_kernel[grid](*common, chunk, num_warps=8)


def _log(x: float) -> float:
    return math.log(x) if x else -math.inf
