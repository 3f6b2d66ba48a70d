"""Finishes latent attention's queries and keys, and stores the keys."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.kernels.operands import Batch, LatentRotation, LayerCache
from shoal.worker.kernels.triton.kv_cache import block_offset
from shoal.worker.kernels.triton.rounded_kv import scale_for, scale_pointer, to_codes
from shoal.worker.kernels.triton.shapes import cache_strides, dense_rows, least_scales, power_of_two


@triton.jit
def _turned(source, angles, HALF: tl.constexpr, WIDTH: tl.constexpr):
    dims = tl.arange(0, WIDTH)
    real = dims < HALF
    cos, sin = tl.load(angles + dims, real, 0.0), tl.load(angles + HALF + dims, real, 0.0)
    low = tl.load(source + dims, real, 0.0).to(tl.float32)
    high = tl.load(source + HALF + dims, real, 0.0).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _store_halves(target, low, high, HALF: tl.constexpr):
    dims = tl.arange(0, low.shape[0])
    tl.store(target + dims, low.to(target.dtype.element_ty), dims < HALF)
    tl.store(target + HALF + dims, high.to(target.dtype.element_ty), dims < HALF)


@triton.jit(do_not_specialize=["positions", "slots"])
def latent_kernel(
    absorbed,
    turning,
    new_keys,
    queries,
    keys,
    rotary,
    positions,
    slots,
    gains,
    eps,
    token_stride,
    head_stride,
    key_stride,
    block_stride,
    least_scale,
    LATENT: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LATENT_WIDTH: tl.constexpr,
    HALF_WIDTH: tl.constexpr,
):
    """The grid is (tokens, heads + 1). A token's last program takes its key."""
    token, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1) - 1
    angles = rotary + tl.load(positions + token).to(tl.int64) * (2 * HALF)
    dims = tl.arange(0, LATENT_WIDTH)
    real = dims < LATENT
    slot = tl.load(slots + token)
    if head < heads:
        row = token * heads + head
        query = queries + row * (LATENT + 2 * HALF)
        tl.store(query + dims, tl.load(absorbed + row * LATENT + dims, real), real)
        tail = turning + token * token_stride + head * head_stride
        query_low, query_high = _turned(tail, angles, HALF, HALF_WIDTH)
        _store_halves(query + LATENT, query_low, query_high, HALF)
    elif slot >= 0:
        new_key = new_keys + token * key_stride
        block, within = keys + block_offset(slot, block_stride, BLOCK_SIZE), slot % BLOCK_SIZE
        latent = tl.load(new_key + dims, real, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent, 0) / LATENT + eps)
        latent *= tl.load(gains + dims, real, 0.0)
        low, high = _turned(new_key + LATENT, angles, HALF, HALF_WIDTH)
        if least_scale is not None:
            largest = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 0)
            scale = scale_for(tl.maximum(tl.max(tl.abs(latent), 0), largest), least_scale, keys)
            tl.store(scale_pointer(block, within, BLOCK_SIZE, LATENT + 2 * HALF), scale)
            latent = to_codes(latent, scale, keys)
            low, high = to_codes(low, scale, keys), to_codes(high, scale, keys)
        key = block + within * (LATENT + 2 * HALF)
        tl.store(key + dims, latent.to(key.dtype.element_ty), real)
        _store_halves(key + LATENT, low, high, HALF)


def rotate_and_write(
    absorbed: Tensor,
    turning: Tensor,
    keys: Tensor,
    rotation: LatentRotation,
    cache: LayerCache,
    batch: Batch,
) -> Tensor:
    turning, keys = dense_rows(turning), dense_rows(keys)
    (tokens, heads, latent), half = absorbed.shape, turning.shape[2] // 2
    queries = absorbed.new_empty(tokens, heads, keys.shape[1])
    latent_kernel[tokens, heads + 1](
        absorbed.contiguous(),
        turning,
        keys,
        queries,
        cache.keys,
        rotation.table.contiguous(),
        batch.positions,
        batch.slots,
        rotation.norm.weight,
        float(rotation.norm.eps),
        *turning.stride()[:2],
        keys.stride(0),
        cache_strides(cache)[0],
        least_scales(cache)[0],
        LATENT=latent,
        HALF=half,
        BLOCK_SIZE=cache.block_size,
        LATENT_WIDTH=power_of_two(latent),
        HALF_WIDTH=power_of_two(half),
        num_warps=1,  # the norm then sums in one order, whatever the strides
        enable_fp_fusion=False,
    )
    return queries
