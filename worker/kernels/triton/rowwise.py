"""Kernels in which each token stands alone: the fused add and RMSNorm, and the gated activation."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.kernels.operands import Activation, Gating
from shoal.worker.kernels.triton.shapes import ceil_div, dense_rows, power_of_two

GATE_CHUNK = 1024


@triton.jit
def norm_kernel(
    residual, update, weight, out, residual_stride, update_stride, width, eps, WIDTH: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH)
    real = columns < width
    row = residual + token * residual_stride + columns
    x = tl.load(row, real, 0.0)
    gains = tl.load(weight + columns, real, 0.0).to(tl.float32)
    if update is not None:
        added = tl.load(update + token * update_stride + columns, real, 0.0)
        x = (x.to(tl.float32) + added.to(tl.float32)).to(x.dtype)
        tl.store(row, x, real)
    wide = x.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 0) / width + eps) * gains
    tl.store(out + token * width + columns, normed.to(x.dtype), real)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, width = residual.shape
    if residual.stride(1) != 1:
        raise ValueError("the residual's rows must be dense")
    update = None if update is None else dense_rows(update)
    out, padded = residual.new_empty(tokens, width), power_of_two(width)
    norm_kernel[(tokens,)](
        residual,
        update,
        weight,
        out,
        residual.stride(0),
        0 if update is None else update.stride(0),
        width,
        float(eps),
        WIDTH=padded,
        # No more threads than columns: a thread with a copy could read it after the store.
        num_warps=min(16, max(1, padded // 256)),
    )
    return out


@triton.jit
def activated(gate, KIND: tl.constexpr):
    if KIND == "relu2":
        gate = tl.maximum(gate, 0.0) * tl.maximum(gate, 0.0)
    elif KIND == "sigmoid":
        gate = 1.0 / (1.0 + tl.exp(-gate))
    elif KIND == "silu":
        gate = gate / (1.0 + tl.exp(-gate))
    elif KIND == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z); the constant is 2 * sqrt(2 / pi)
        gate = gate / (1.0 + tl.exp(-1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)))
    return gate


@triton.jit
def gate_kernel(
    x, gates, out, x_stride, gate_stride, width, KIND: tl.constexpr, CHUNK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    real = columns < width
    result = activated(
        tl.load(gates + token * gate_stride + columns, real, 0.0).to(tl.float32), KIND
    )
    if x is not None:
        result *= tl.load(x + token * x_stride + columns, real, 0.0).to(tl.float32)
    tl.store(out + token * width + columns, result.to(out.dtype.element_ty), real)


def gate(x: Tensor | None, gates: Tensor, kind: Activation | Gating) -> Tensor:
    """x * kind(gates), or without `x` the second factor alone."""
    x, gates, (tokens, width) = None if x is None else dense_rows(x), dense_rows(gates), gates.shape
    out = (gates if x is None else x).new_empty(tokens, width)
    strides = (0 if x is None else x.stride(0), gates.stride(0))
    gate_kernel[tokens, ceil_div(width, GATE_CHUNK)](
        x, gates, out, *strides, width, KIND=kind, CHUNK=GATE_CHUNK
    )
    return out
