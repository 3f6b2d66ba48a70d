"""Kernels that write the KV pool. A block is [KV heads, block_size, head_dim], and any scales.

Offsets are 64-bit from the block id on, since a pool may hold more than 2^31 elements.
"""

import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.kernels.operands import AttentionSpec, Batch, LayerCache, Rotation
from shoal.worker.kernels.triton.rounded_kv import store_heads
from shoal.worker.kernels.triton.shapes import (
    cache_strides,
    ceil_div,
    dense_rows,
    least_scales,
    power_of_two,
)

HEADS_PER_PROGRAM = 16
COPY_CHUNK = 8192


@triton.jit
def block_offset(slot, block_stride, BLOCK_SIZE: tl.constexpr):
    return (slot // BLOCK_SIZE).to(tl.int64) * block_stride


@triton.jit(do_not_specialize=["slots"])
def write_kernel(
    new_keys,
    new_values,
    keys,
    values,
    slots,
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    block_stride,
    kv_head_stride,
    least_key_scale,
    least_value_scale,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    dims = tl.arange(0, WIDTH)[None, :]
    slot = tl.load(slots + token)
    if slot < 0:
        return
    real, within = heads < KV_HEADS, slot % BLOCK_SIZE
    mask = real & (dims < HEAD_DIM)
    offsets = block_offset(slot, block_stride, BLOCK_SIZE) + heads * kv_head_stride
    key = tl.load(new_keys + token * key_token_stride + heads * key_head_stride + dims, mask)
    store_heads(keys + offsets, within, key, real, least_key_scale, BLOCK_SIZE, HEAD_DIM)
    value = tl.load(
        new_values + token * value_token_stride + heads * value_head_stride + dims, mask
    )
    store_heads(values + offsets, within, value, real, least_value_scale, BLOCK_SIZE, HEAD_DIM)


def write_kv(keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
    keys, values = dense_rows(keys), dense_rows(values)
    tokens, kv_heads, head_dim = keys.shape
    write_kernel[tokens, ceil_div(kv_heads, HEADS_PER_PROGRAM)](
        keys,
        values,
        cache.keys,
        cache.values,
        slots,
        *keys.stride()[:2],
        *values.stride()[:2],
        *cache_strides(cache),
        *least_scales(cache),
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=cache.block_size,
        ROWS=HEADS_PER_PROGRAM,
        WIDTH=power_of_two(head_dim),
    )


@triton.jit
def _norm_heads(x, mate, chosen, weight, eps, dims, mates, HEAD_DIM: tl.constexpr):
    """RMSNorm of the chosen heads, and of the same elements in the order of their mates."""
    factor = tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_DIM + eps)
    x = tl.where(chosen, x * factor * tl.load(weight + dims, dims < HEAD_DIM, 0.0), x)
    return x, tl.where(chosen, mate * factor * tl.load(weight + mates, dims < HEAD_DIM, 0.0), mate)


@triton.jit(do_not_specialize=["positions", "slots"])
def rotate_kernel(
    qkv,
    queries,
    keys,
    values,
    rotary,
    positions,
    slots,
    query_norm,
    key_norm,
    value_norm,
    eps,
    growth_span,
    growth_rate,
    token_stride,
    block_stride,
    kv_head_stride,
    least_key_scale,
    least_value_scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A program takes a run of one token's heads, which count queries, then keys, then values."""
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    dims = tl.arange(0, WIDTH)[None, :]
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS
    is_key = (heads >= HEADS) & (heads < HEADS + KV_HEADS)
    real = (heads < HEADS + 2 * KV_HEADS) & (dims < HEAD_DIM)
    turns = dims < 2 * HALF
    mates = tl.where(dims < HALF, dims + HALF, tl.where(turns, dims - HALF, dims))

    slot = tl.load(slots + token)
    source = qkv + token * token_stride + heads * HEAD_DIM
    x = tl.load(source + dims, real, 0.0).to(tl.float32)
    mate = tl.load(source + mates, real, 0.0).to(tl.float32)
    if query_norm is not None:
        x, mate = _norm_heads(x, mate, is_query, query_norm, eps, dims, mates, HEAD_DIM)
    if key_norm is not None:
        x, mate = _norm_heads(x, mate, is_key, key_norm, eps, dims, mates, HEAD_DIM)
    if value_norm is not None:
        x, mate = _norm_heads(x, mate, is_value, value_norm, eps, dims, mates, HEAD_DIM)
    turned = x
    if rotary is not None:
        angles = rotary + tl.load(positions + token).to(tl.int64) * (2 * HALF)
        cos = tl.load(angles + tl.minimum(dims, mates), turns, 1.0)
        sin = tl.load(angles + HALF + tl.minimum(dims, mates), turns, 0.0)
        turned = x * cos + mate * tl.where(dims < HALF, -sin, sin)
    if growth_span is not None:
        spans = (tl.load(positions + token) + 1) // growth_span
        turned *= tl.where(is_query, 1.0 + growth_rate * tl.log(1.0 + spans.to(tl.float32)), 1.0)

    turned = turned.to(queries.dtype.element_ty)
    tl.store(queries + (token * HEADS + heads) * HEAD_DIM + dims, turned, real & is_query)
    if slot < 0:
        return
    kv_heads = (heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)).to(tl.int64)
    offsets = block_offset(slot, block_stride, BLOCK_SIZE) + kv_heads * kv_head_stride
    within, has_value = slot % BLOCK_SIZE, is_value & (heads < HEADS + 2 * KV_HEADS)
    value = x.to(queries.dtype.element_ty)
    store_heads(keys + offsets, within, turned, is_key, least_key_scale, BLOCK_SIZE, HEAD_DIM)
    store_heads(values + offsets, within, value, has_value, least_value_scale, BLOCK_SIZE, HEAD_DIM)


def rotate_and_write(
    qkv: Tensor, rotation: Rotation, cache: LayerCache, spec: AttentionSpec, batch: Batch
) -> Tensor:
    qkv, head_dim, table = dense_rows(qkv), spec.head_dim, rotation.table
    tokens, heads = qkv.shape[0], spec.kv_head_of.shape[0]
    kv_heads = cache.keys.shape[1] * rotation.stores_kv
    queries = qkv.new_empty(tokens, heads, head_dim)
    norms = (rotation.query_norm, rotation.key_norm, rotation.value_norm)
    rotate_kernel[tokens, ceil_div(heads + 2 * kv_heads, HEADS_PER_PROGRAM)](
        qkv,
        queries,
        cache.keys,
        cache.values,
        None if table is None else table.contiguous(),
        batch.turning_positions,
        batch.slots,
        *(norm.weight if norm else None for norm in norms),
        next((float(norm.eps) for norm in norms if norm), 0.0),
        *(rotation.query_growth or (None, None)),
        qkv.stride(0),
        *cache_strides(cache),
        *least_scales(cache),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        HALF=0 if table is None else table.shape[1] // 2,
        BLOCK_SIZE=cache.block_size,
        ROWS=HEADS_PER_PROGRAM,
        WIDTH=power_of_two(head_dim),
        # Each count of heads is another binary, and all of them must round alike.
        enable_fp_fusion=False,
    )
    return queries


# Start-up compiles it on a small pool, and a stride past 2^31 must not need another binary.
@triton.jit(do_not_specialize=["copies"])
def copy_kernel(pool, copies, plane_stride: tl.int64, block_stride, elements, CHUNK: tl.constexpr):
    pair = copies + 2 * tl.program_id(0)
    offsets = tl.program_id(2) * CHUNK + tl.arange(0, CHUNK)
    plane = pool + tl.program_id(1).to(tl.int64) * plane_stride + offsets
    data = tl.load(plane + tl.load(pair).to(tl.int64) * block_stride, offsets < elements)
    tl.store(plane + tl.load(pair + 1).to(tl.int64) * block_stride, data, offsets < elements)


def copy_blocks(pool: Tensor, copies: Tensor) -> None:
    planes, _, elements = pool.shape
    copy_kernel[copies.shape[0], planes, ceil_div(elements, COPY_CHUNK)](
        pool, copies.contiguous(), *pool.stride()[:2], elements, CHUNK=COPY_CHUNK
    )
