"""A matrix product for what cuBLAS does not offer: a fixed order of summation, and coded weights.

cuBLAS picks its algorithm by the number of rows, and may split the sum among programs. Here one
program sums each output element from first to last.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.formats.floats import Floats
from shoal.worker.kernels.operands import PlainLinear
from shoal.worker.kernels.triton.shapes import ceil_div
from shoal.worker.kernels.triton.weight_tiles import load_tile, weight_arguments

BAND = tl.constexpr(16)  # tiles of tokens that pass over the weights together, sharing the L2 cache


class ProductTiling(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int


def choose_tiling(tokens: int, dtype: torch.dtype, deterministic: bool) -> ProductTiling:
    if dtype == torch.float32:  # no tensor cores
        return ProductTiling(32, 64, 32, 4, 2)
    if deterministic or 16 < tokens <= 256:  # one binary for every batch is what fixes the order
        return ProductTiling(64, 64, 128, 4, 3)
    return ProductTiling(16, 32, 256, 4, 4) if tokens <= 16 else ProductTiling(128, 128, 64, 8, 3)


def tokens_for_each_tiling(dtype: torch.dtype, deterministic: bool) -> list[int]:
    return [*{choose_tiling(n, dtype, deterministic): n for n in (259, 3, 19)}.values()]


@triton.jit(do_not_specialize=["num_tokens"])
def matmul_kernel(
    x,
    bias,
    out,
    num_tokens,
    in_features,
    out_features,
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
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Compute weight @ x.T. Tensor cores take the left side from registers, where codes widen."""
    per_band = BAND * ((out_features + OUTPUTS - 1) // OUTPUTS)
    band = tl.program_id(0) // per_band
    within = tl.program_id(0) % per_band
    height = tl.minimum((num_tokens + TOKENS - 1) // TOKENS - band * BAND, BAND)
    tokens = ((band * BAND + within % height) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    outputs = (within // height * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)
    real_token = (tokens < num_tokens)[None, :]
    real_output = (outputs < out_features)[:, None]

    depths = tl.arange(0, DEPTH)
    inputs = x + tokens[None, :] * in_features + depths[:, None]
    total = tl.full([OUTPUTS, TOKENS], 0.0, tl.float32)
    for done in range(0, in_features, DEPTH):
        inside = depths < in_features - done
        left = load_tile(
            weight,
            group_scales,
            zeros,
            outputs[:, None],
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
        right = tl.load(inputs, real_token & inside[:, None], 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
        inputs += DEPTH

    if scale is not None:
        total *= tl.load(scale + outputs[:, None], real_output, 0.0)
    if bias is not None:
        total += tl.load(bias + outputs[:, None], real_output, 0.0).to(tl.float32)
    target = out + tokens[None, :] * out_features + outputs[:, None]
    tl.store(target, total.to(out.dtype.element_ty), real_token & real_output)


def matmul(x: Tensor, linear: PlainLinear, dtype: torch.dtype, deterministic: bool) -> Tensor:
    """x @ weight.T * scale + bias, as `dtype`."""
    tokens = x.shape[0]
    out = x.new_empty((tokens, linear.out_features), dtype=dtype)
    tiling = choose_tiling(tokens, x.dtype, deterministic)
    programs = ceil_div(tokens, tiling.tokens) * ceil_div(linear.out_features, tiling.outputs)
    matmul_kernel[(programs,)](
        x.contiguous(),
        linear.bias,
        out,
        tokens,
        linear.in_features,
        linear.out_features,
        **weight_arguments(linear.matrix, tiling.depth),
        TOKENS=tiling.tokens,
        OUTPUTS=tiling.outputs,
        DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        # ptxas would spill to fit more programs, which tiles of floats leave no memory for.
        maxnreg=255 if isinstance(linear.matrix.format, Floats) else None,
        # Each rank's width may be another binary, and all of them must round alike.
        enable_fp_fusion=not deterministic,
    )
    return out
