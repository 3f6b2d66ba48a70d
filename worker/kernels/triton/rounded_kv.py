"""Reads and writes KV in 8 bits, as formats/kv.py rounds it. A pool's pointer says which code."""

import triton
import triton.language as tl

from shoal.worker.formats import kv
from shoal.worker.kernels.triton.codes import from_e4m3, from_int8, to_e4m3, to_int8

SCALE_BYTES = tl.constexpr(kv.SCALE_BYTES)


@triton.jit
def scale_pointer(heads, within, BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr):
    """`heads` point to the start of a head in a block, and `within` counts tokens from there."""
    scales = heads + BLOCK_SIZE * HEAD_DIM + within * SCALE_BYTES
    return scales.to(tl.pointer_type(tl.float32), bitcast=True)


@triton.jit
def scale_for(largest, least_scale, pool):
    return tl.maximum(largest / (127.0 if pool.dtype.element_ty == tl.int8 else 448.0), least_scale)


@triton.jit
def to_codes(x, scale, pool):
    return to_int8(x / scale) if pool.dtype.element_ty == tl.int8 else to_e4m3(x / scale)


@triton.jit
def from_codes(codes):
    return from_int8(codes) if codes.dtype == tl.int8 else from_e4m3(codes)


@triton.jit
def store_heads(
    heads, within, x, real, least_scale, BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr
):
    """Store each `real` row of `x` as a token's head. It is rounded if there is a `least_scale`."""
    dims = tl.arange(0, x.shape[1])[None, :]
    if least_scale is not None:
        wide = tl.where(dims < HEAD_DIM, x.to(tl.float32), 0.0)
        scale = scale_for(tl.max(tl.abs(wide), 1)[:, None], least_scale, heads)
        tl.store(scale_pointer(heads, within, BLOCK_SIZE, HEAD_DIM), scale, real)
        stored = to_codes(wide, scale, heads)
    else:
        stored = x.to(heads.dtype.element_ty)
    tl.store(heads + within * HEAD_DIM + dims, stored, real & (dims < HEAD_DIM))
