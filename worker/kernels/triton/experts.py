"""All experts' products in one launch, and the sum of each token's results.

The grid has room for any choice of experts, so it depends only on the number of tokens, as CUDA
graphs require. One program sums each output element from first to last.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.kernels.operands import (
    ClampedGate,
    ExpertGate,
    ExpertStack,
    PlainLinear,
    num_factors,
)
from shoal.worker.kernels.triton.matmul import ProductTiling
from shoal.worker.kernels.triton.routing import SortedChoice
from shoal.worker.kernels.triton.rowwise import activated
from shoal.worker.kernels.triton.shapes import ceil_div, power_of_two
from shoal.worker.kernels.triton.weight_tiles import load_tile, weight_arguments

MIX_CHUNK = 1024
CROWD = 16  # pairs for each expert, beyond which tiles are wide


def choose_tiling(crowded: bool, dtype: torch.dtype, deterministic: bool) -> ProductTiling:
    if dtype == torch.float32:  # no tensor cores
        return ProductTiling(16, 64, 32, 4, 2)
    if deterministic or crowded:
        return ProductTiling(64, 128, 64, 4, 3)
    return ProductTiling(16, 64, 128, 4, 4)


def tokens_for_each_tiling(
    count: int, slots: int, dtype: torch.dtype, deterministic: bool
) -> list[int]:
    most = max(CROWD * count // slots, 1)
    tilings = {choose_tiling(n > most, dtype, deterministic): n for n in (most + 1, min(most, 9))}
    return [*tilings.values()]


@triton.jit
def _find_pairs(starts, tile, count, EXPERTS: tl.constexpr, PAIRS: tl.constexpr):
    """A tile's expert, and its range of the sorted pairs. A spare tile has an empty range."""
    experts = tl.arange(0, EXPERTS)
    first = tl.load(starts + experts, experts < count, 0)
    end = tl.load(starts + experts + 1, experts < count, 0)
    tiles = (end - first + PAIRS - 1) // PAIRS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    own = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(own, experts, 0), 0),
        tl.sum(tl.where(own, first + within * PAIRS, 0), 0),
        tl.sum(tl.where(own, end, 0), 0),
    )


@triton.jit
def _finished(total, scale, bias, rows, real):
    if scale is not None:
        total *= tl.load(scale + rows, real, 0.0)
    if bias is not None:
        total += tl.load(bias + rows, real, 0.0).to(tl.float32)
    return total


@triton.jit
def grouped_kernel(
    x,
    bias,
    addend,
    out,
    order,
    starts,
    count,
    in_features,
    width,
    slope,
    limit,
    weight,
    scale,
    group_scales,
    zeros,
    row_length,
    scale_row_stride,
    scale_group_stride,
    CODE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    SHARING: tl.constexpr,
    GATED: tl.constexpr,
    KIND: tl.constexpr,
    EXPERTS: tl.constexpr,
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """An expert has `width` rows of `weight`. If they are gates, as many more follow."""
    across = (width + OUTPUTS - 1) // OUTPUTS
    expert, first, end = _find_pairs(starts, tl.program_id(0) // across, count, EXPERTS, PAIRS)
    if first >= end:
        return
    places = first + tl.arange(0, PAIRS)
    pairs = tl.load(order + places, places < end, 0).to(tl.int64)[None, :]
    real_pair = (places < end)[None, :]
    outputs = (tl.program_id(0) % across * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    real_output = outputs < width
    rows = expert.to(tl.int64) * (width * (1 + GATED)) + outputs

    depths = tl.arange(0, DEPTH)
    inputs = x + pairs // SHARING * in_features + depths[:, None]
    total = tl.full([OUTPUTS, PAIRS], 0.0, tl.float32)
    up = tl.full([OUTPUTS, PAIRS], 0.0, tl.float32)
    for done in range(0, in_features, DEPTH):
        inside = depths < in_features - done
        right = tl.load(inputs + done, real_pair & inside[:, None], 0.0)
        left = load_tile(
            weight,
            group_scales,
            zeros,
            rows,
            real_output,
            done,
            in_features,
            row_length,
            scale_row_stride,
            scale_group_stride,
            CODE,
            SCALE_TYPE,
            GROUP,
            SPAN,
            DEPTH,
        )
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
        if GATED:
            left = load_tile(
                weight,
                group_scales,
                zeros,
                rows + width,
                real_output,
                done,
                in_features,
                row_length,
                scale_row_stride,
                scale_group_stride,
                CODE,
                SCALE_TYPE,
                GROUP,
                SPAN,
                DEPTH,
            )
            up = tl.dot(left.to(right.dtype), right, up, input_precision="ieee")

    total = _finished(total, scale, bias, rows, real_output)
    real, place = real_pair & real_output, pairs * (width * (1 + GATED)) + outputs
    if addend is not None:
        total += tl.load(addend + place, real, 0.0).to(tl.float32)
    if GATED:
        up = _finished(up, scale, bias, rows + width, real_output)
        if addend is not None:
            up += tl.load(addend + place + width, real, 0.0).to(tl.float32)
        if limit is None:
            total = activated(total, KIND) * up
        else:
            total = tl.minimum(total, limit)
            up = tl.minimum(tl.maximum(up, -limit), limit)
            total = total / (1.0 + tl.exp(-slope * total)) * (up + 1.0)
    else:
        total = activated(total, KIND)
    tl.store(out + pairs * width + outputs, total.to(out.dtype.element_ty), real)


def grouped_matmul(
    x: Tensor,
    stack: ExpertStack,
    choice: SortedChoice,
    gate: ExpertGate | None,
    deterministic: bool,
    addend: Tensor | None = None,
) -> Tensor:
    assert isinstance(stack.linear, PlainLinear)
    pairs = len(choice.order)
    tiling = choose_tiling(pairs > CROWD * stack.count, x.dtype, deterministic)
    width, outputs = (size // num_factors(gate) for size in (stack.outputs, tiling.outputs))
    # Each expert that has any pair may leave one tile partly empty.
    tiles = min(pairs, pairs // tiling.tokens + stack.count)
    clamp = (
        (float(gate.slope), float(gate.limit)) if isinstance(gate, ClampedGate) else (None, None)
    )
    out = x.new_empty(pairs, width)
    grouped_kernel[(tiles * ceil_div(width, outputs),)](
        x.contiguous(),
        stack.linear.bias,
        addend,
        out,
        choice.order,
        choice.starts,
        stack.count,
        stack.linear.in_features,
        width,
        *clamp,
        **weight_arguments(stack.linear.matrix, tiling.depth),
        SHARING=pairs // len(x),
        GATED=num_factors(gate) - 1,
        KIND=None if isinstance(gate, ClampedGate) else gate,
        EXPERTS=power_of_two(stack.count),
        PAIRS=tiling.tokens,
        OUTPUTS=outputs,
        DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        # Each rank's width may be another binary, and all of them must round alike.
        enable_fp_fusion=not deterministic,
    )
    return out


@triton.jit
def mix_kernel(x, weights, out, width, SLOTS: tl.constexpr, CHUNK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    total = tl.full([CHUNK], 0.0, tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = token * SLOTS + slot
        row = tl.load(x + pair * width + columns, columns < width, 0.0)
        total += row.to(tl.float32) * tl.load(weights + pair)
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), columns < width)


def mix(x: Tensor, weights: Tensor) -> Tensor:
    (tokens, slots), width = weights.shape, x.shape[1]
    out = x.new_empty(tokens, width)
    mix_kernel[tokens, ceil_div(width, MIX_CHUNK)](
        x.contiguous(),
        weights.contiguous(),
        out,
        width,
        SLOTS=slots,
        CHUNK=MIX_CHUNK,
        enable_fp_fusion=False,
    )
    return out
