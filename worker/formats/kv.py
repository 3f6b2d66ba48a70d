"""How keys and values are stored: in the model's dtype, or rounded to 8 bits.

A rounded head of one token is a code for each element and a float32 scale, which puts its largest
element on the largest code. Nothing is clipped, and no other token or head has any say in it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.worker.formats.grouped import code_values
from shoal.worker.loading.weights import Weights

SCALE_BYTES = 4
# e4m3 is held as uint8, since Triton has no such type on older GPUs.
_CODE_DTYPES = {"fp8": torch.uint8, "int8": torch.int8}
_TINY_SCALE = 1e-20  # a head of zeros is divided by this
# Under an attention module. {0} is k or v.
_SCALE_NAMES = (
    *("{0}_scale", "attn.{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale"),
    *("{0}_proj.output_scale", "kv_scale"),
)


class LeastScales(NamedTuple):
    """A head takes a larger scale only if it would overflow this one."""

    keys: float = _TINY_SCALE
    values: float = _TINY_SCALE


@dataclass(frozen=True, slots=True)
class KvFormat:
    dtype: torch.dtype  # of the pool's elements

    @classmethod
    def named(cls, kv_cache_dtype: str, model_dtype: torch.dtype) -> "KvFormat":
        return cls(_CODE_DTYPES.get(kv_cache_dtype, model_dtype))

    def width(self, heads: int, head_dim: int) -> int:
        """The pool's elements that a token's keys take, or its values."""
        return heads * (head_dim + SCALE_BYTES * (self.dtype.itemsize == 1))

    def least_scales(self, weights: Weights, attention: str) -> LeastScales:
        """The checkpoint's, for this module. They are made for e4m3, and too coarse for int8."""
        if self.dtype != _CODE_DTYPES["fp8"]:
            return LeastScales()
        return LeastScales(*(_published_scale(weights, attention, part) for part in "kv"))


def _published_scale(weights: Weights, attention: str, part: str) -> float:
    names = (f"{attention}.{name.format(part)}" for name in _SCALE_NAMES)
    if (name := next((name for name in names if name in weights.shapes), None)) is None:
        return _TINY_SCALE
    scales = weights.read_codes(name).flatten().tolist()
    if not scales or not all(0 <= scale < math.inf for scale in scales):
        raise SetupError(f"the checkpoint's {name!r} is not a positive, finite scale")
    return max(float(min(scales)), _TINY_SCALE)  # some have one for each head


def round_heads(x: Tensor, dtype: torch.dtype, least_scale: float) -> tuple[Tensor, Tensor]:
    """The codes of [..., head_dim], and their scales."""
    x, is_int = x.float(), dtype == torch.int8
    scales = (x.abs().amax(-1) / (127 if is_int else 448)).clamp(min=least_scale)
    x = x / scales[..., None]
    return (x.round().to(dtype) if is_int else x.to(torch.float8_e4m3fn).view(dtype)), scales


def widen_heads(codes: Tensor, scales: Tensor) -> Tensor:
    return code_values(codes, "int8" if codes.dtype == torch.int8 else "e4m3") * scales[..., None]
