"""Kernels that write the KV pool. A block is [KV heads, block_size, head_dim].

Offsets are 64-bit from the block id on, since a pool may hold more than 2^31 elements.
"""

import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.kernels.interface import Batch, Decoder, DecoderLayer, LayerCache
from shoal.worker.kernels.triton.shapes import cache_strides, ceil_div, dense_rows, power_of_two

HEADS_PER_PROGRAM = 16
COPY_CHUNK = 4096


@triton.jit
def _slot_offset(slot, block_stride, BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr):
    return (slot // BLOCK_SIZE).to(tl.int64) * block_stride + slot % BLOCK_SIZE * HEAD_DIM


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
    mask = (heads < KV_HEADS) & (dims < HEAD_DIM)
    offsets = _slot_offset(slot, block_stride, BLOCK_SIZE, HEAD_DIM) + heads * kv_head_stride + dims
    key = tl.load(new_keys + token * key_token_stride + heads * key_head_stride + dims, mask)
    tl.store(keys + offsets, key, mask)
    value = tl.load(
        new_values + token * value_token_stride + heads * value_head_stride + dims, mask
    )
    tl.store(values + offsets, value, mask)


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
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_SIZE=cache.block_size,
        ROWS=HEADS_PER_PROGRAM,
        WIDTH=power_of_two(head_dim),
    )


@triton.jit
def _norm_heads(low, high, chosen, weight, eps, dims, HALF: tl.constexpr):
    """RMSNorm of the chosen heads, each given as two halves."""
    squares = tl.sum(low * low + high * high, 1)[:, None]
    factor = tl.rsqrt(squares / (2 * HALF) + eps)
    low_weight = tl.load(weight + dims, dims < HALF, 0.0).to(tl.float32)
    high_weight = tl.load(weight + HALF + dims, dims < HALF, 0.0).to(tl.float32)
    low = tl.where(chosen, low * factor * low_weight, low)
    return low, tl.where(chosen, high * factor * high_weight, high)


@triton.jit
def _store_halves(rows, low, high, mask, HALF: tl.constexpr):
    tl.store(rows, low.to(rows.dtype.element_ty), mask)
    tl.store(rows + HALF, high.to(rows.dtype.element_ty), mask)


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
    eps,
    token_stride,
    block_stride,
    kv_head_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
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
    real = (heads < HEADS + 2 * KV_HEADS) & (dims < HALF)

    slot = tl.load(slots + token)
    source = qkv + token * token_stride + heads * (2 * HALF) + dims
    low = tl.load(source, real, 0.0).to(tl.float32)
    high = tl.load(source + HALF, real, 0.0).to(tl.float32)
    if query_norm is not None:
        low, high = _norm_heads(low, high, is_query, query_norm, eps, dims, HALF)
    if key_norm is not None:
        low, high = _norm_heads(low, high, is_key, key_norm, eps, dims, HALF)
    angles = rotary + tl.load(positions + token).to(tl.int64) * (2 * HALF) + dims
    cos = tl.load(angles, dims < HALF, 0.0)
    sin = tl.load(angles + HALF, dims < HALF, 0.0)
    turned_low = low * cos - high * sin
    turned_high = high * cos + low * sin

    target = queries + (token * HEADS + heads) * (2 * HALF) + dims
    _store_halves(target, turned_low, turned_high, real & is_query, HALF)
    if slot < 0:
        return
    kv_heads = (heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)).to(tl.int64)
    offsets = _slot_offset(slot, block_stride, BLOCK_SIZE, 2 * HALF) + kv_heads * kv_head_stride
    _store_halves(keys + offsets + dims, turned_low, turned_high, real & is_key, HALF)
    _store_halves(values + offsets + dims, low, high, real & is_value, HALF)


def rotate_and_write(qkv: Tensor, layer: DecoderLayer, decoder: Decoder, batch: Batch) -> Tensor:
    qkv, cache, head_dim = dense_rows(qkv), layer.cache, layer.attention.head_dim
    tokens, heads, kv_heads = qkv.shape[0], layer.attention.kv_head_of.shape[0], cache.keys.shape[1]
    queries = qkv.new_empty(tokens, heads, head_dim)
    rotate_kernel[tokens, ceil_div(heads + 2 * kv_heads, HEADS_PER_PROGRAM)](
        qkv,
        queries,
        cache.keys,
        cache.values,
        decoder.rotary.contiguous(),
        batch.positions,
        batch.slots,
        layer.query_norm,
        layer.key_norm,
        float(decoder.norm_eps),
        qkv.stride(0),
        *cache_strides(cache),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        BLOCK_SIZE=cache.block_size,
        ROWS=HEADS_PER_PROGRAM,
        WIDTH=power_of_two(head_dim // 2),
    )
    return queries


@triton.jit(do_not_specialize=["copies"])
def copy_kernel(pool, copies, plane_stride, block_stride, elements, CHUNK: tl.constexpr):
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
