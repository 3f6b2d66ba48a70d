"""Codes of 4 and 8 bits to float32 and back, by moving bits.

GPUs before compute capability 8.9 have no FP8 type, and all convert integers to floats slowly.
"""

import triton
import triton.language as tl

INTEGER_BIAS = tl.constexpr(2.0**23)


@triton.jit
def biased(codes):
    """INTEGER_BIAS + codes, for a uint8."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def from_e4m3(codes):
    """In these bits of a float16, a code stands for a 256th of its value."""
    wide = codes.to(tl.int32)
    bits = ((wide & 0x7F) << 7 | (wide & 0x80) << 8).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def from_e2m1(codes):
    wide = codes.to(tl.int32)
    bits = ((wide & 7) << 9 | (wide & 8) << 12).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def from_e8m0(codes):
    return (codes.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_e4m3(x):
    """The nearest code, or the even one of two, for a float32 within ±448."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = (size - (120 << 23) + 0x7FFFF + (size >> 20 & 1)) >> 20
    subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True)  # the addition does the rounding
    return (tl.where(size < (121 << 23), subnormal, normal) & 0x7F | bits >> 24 & 0x80).to(tl.uint8)


@triton.jit
def to_int8(x):
    return (x + 1.5 * INTEGER_BIAS).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def from_int8(codes):
    return biased(codes.to(tl.uint8, bitcast=True) ^ 0x80) - (INTEGER_BIAS + 128.0)
