"""Sizes and strides for launching kernels. Triton's own helpers cost microseconds a call."""

from torch import Tensor

from shoal.worker.kernels.operands import LayerCache


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(size: int) -> int:
    """The least power of two that is no smaller."""
    return 1 << max(size - 1, 0).bit_length()


def dense_rows(x: Tensor) -> Tensor:
    """Kernels take a stride for every axis but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


def least_scales(cache: LayerCache) -> tuple[float | None, float | None]:
    """Of keys and of values. None tells a kernel not to round."""
    return cache.least_scales if cache.is_rounded else (None, None)


def cache_strides(cache: LayerCache) -> tuple[int, int]:
    """The elements from one block to the next, and from one KV head to the next."""
    block_stride, head_stride, last = strides = cache.keys.stride()
    if last != 1 or cache.values.stride() != strides:
        raise ValueError("keys and values must have the same strides, the last of them 1")
    return block_stride, head_stride
