"""Finishes latent attention's queries and keys, and stores the keys."""

import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.kernels.interface import Batch, LatentRotation, LayerCache
from shoal.worker.kernels.triton.kv_cache import slot_offset
from shoal.worker.kernels.triton.shapes import cache_strides, dense_rows, power_of_two


@triton.jit
def _store_turned(target, source, angles, HALF: tl.constexpr, WIDTH: tl.constexpr):
    dims = tl.arange(0, WIDTH)
    real = dims < HALF
    cos, sin = tl.load(angles + dims, real), tl.load(angles + HALF + dims, real)
    low = tl.load(source + dims, real).to(tl.float32)
    high = tl.load(source + HALF + dims, real).to(tl.float32)
    tl.store(target + dims, (low * cos - high * sin).to(target.dtype.element_ty), real)
    tl.store(target + HALF + dims, (high * cos + low * sin).to(target.dtype.element_ty), real)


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
        _store_turned(query + LATENT, tail, angles, HALF, HALF_WIDTH)
    elif slot >= 0:
        new_key = new_keys + token * key_stride
        key = keys + slot_offset(slot, block_stride, BLOCK_SIZE, LATENT + 2 * HALF)
        latent = tl.load(new_key + dims, real, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent, 0) / LATENT + eps)
        tl.store(key + dims, (latent * tl.load(gains + dims, real)).to(key.dtype.element_ty), real)
        _store_turned(key + LATENT, new_key + LATENT, angles, HALF, HALF_WIDTH)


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
        LATENT=latent,
        HALF=half,
        BLOCK_SIZE=cache.block_size,
        LATENT_WIDTH=power_of_two(latent),
        HALF_WIDTH=power_of_two(half),
        num_warps=1,  # the norm then sums in one order, whatever the strides
        enable_fp_fusion=False,
    )
    return queries
