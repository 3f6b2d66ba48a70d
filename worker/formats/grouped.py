"""Codes of 4 or 8 bits, with a scale for each output and perhaps one for each group of inputs.

    weight = output's scale * group's scale * (the code's value - group's zero)

Every published layout is read into this. Its parts are the codes (uint8; the low nibble comes
first, and rows are padded to whole groups), float32 scales [outputs], and then, if it has them,
the groups' scales and their uint8 zeros, each [outputs, groups].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.worker.formats.int8 import Int8
from shoal.worker.formats.interface import Matrix, WeightFormat

# An integer's value is its code, and without zeros of its own its zero is half the range.
Code = Literal["int4", "int8", "e2m1", "e4m3"]
# The last two are held as uint8. An e8m0 is the exponent of a float32.
ScaleType = Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"]

_SCALE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "e4m3": 1, "e8m0": 1}
_LARGEST = {"int4": 8, "int8": 127, "e2m1": 6, "e4m3": 448}
_E2M1_EDGES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
# Steps from zero to a group's extreme, counted towards the side that has 8 codes.
_INT4_REACHES = (6.6, 7.0, 7.3, 7.6, 7.8, 8.0, 8.2, 8.4, 8.7, 9.0, -7.0, -7.4)
_ENCODED_AT_ONCE = 1 << 18  # weights; the float32 copies then stay in the processor's cache


@dataclass(frozen=True)
class Grouped(WeightFormat):
    code: Code
    group: int | None = None  # inputs
    scale_type: ScaleType = "float16"
    has_zeros: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.code in ("int4", "e2m1") else 8

    @property
    def middle(self) -> int:
        """The code of 0, unless there are zeros."""
        return 1 << self.bits - 1 if self.code.startswith("int") else 0

    def padded(self, inputs: int) -> int:
        unit = (self.group or 1) * (2 if self.bits == 4 and (self.group or 1) % 2 else 1)
        return -(-inputs // unit) * unit

    def num_bytes(self, outputs: int, inputs: int) -> int:
        groups = self.padded(inputs) // self.group if self.group else 0
        each = _SCALE_BYTES[self.scale_type] + self.has_zeros
        return outputs * (self.padded(inputs) * self.bits // 8 + 4 + groups * each)

    def for_tables(self) -> WeightFormat:
        return Int8(self.dtype) if self.bits == 4 else self

    def unpack(self, codes: Tensor) -> Tensor:
        """A byte for each code."""
        return torch.stack([codes & 15, codes >> 4], -1).flatten(-2) if self.bits == 4 else codes

    def pack(self, codes: Tensor) -> Tensor:
        """The reverse, with any padding that is missing."""
        codes = F.pad(codes, (0, self.padded(codes.shape[1]) - codes.shape[1]))
        return codes[:, ::2] | codes[:, 1::2] << 4 if self.bits == 4 else codes

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        codes, output_scales, *of_groups = parts
        values = code_values(self.unpack(codes), self.code)
        if self.group:
            values = torch.unflatten(values, 1, (-1, self.group))
            values = values - (of_groups[1][:, :, None] if self.has_zeros else self.middle)
            values = (values * code_values(of_groups[0], self.scale_type)[:, :, None]).flatten(1)
        elif self.middle:
            values -= self.middle
        return values * output_scales[:, None]

    def encode(self, weight: Tensor) -> Matrix:
        """Symmetric, whether or not there are zeros. A row's result depends on no other row."""
        height = max(_ENCODED_AT_ONCE // max(weight.shape[1], 1), 1)
        # Room for all of it comes first: results kept between the copies would fragment the heap.
        parts = [part.new_empty(len(weight), *part.shape[1:]) for part in self._encode(weight[:0])]
        for start in range(0, len(weight), height):
            rows = slice(start, start + height)
            for whole, part in zip(parts, self._encode(weight[rows]), strict=True):
                whole[rows] = part
        return Matrix(self, tuple(parts), weight.shape[1])

    def _encode(self, weight: Tensor) -> list[Tensor]:
        padding = max(self.padded(weight.shape[1]), self.padded(1)) - weight.shape[1]
        x = F.pad(weight.to(self.dtype).float(), (0, padding))
        tiny, largest = torch.finfo(torch.float32).tiny, _LARGEST[self.code]
        output_scales = (x.abs().amax(1) / largest).clamp(min=tiny)
        x /= output_scales[:, None]
        if not self.group:
            return [self.pack(self._nearest(x)), output_scales]
        x = torch.unflatten(x, 1, (-1, self.group))
        steps = _int4_steps(x) if self.code == "int4" else x.abs().amax(2) / largest
        scales = _stored_scales(steps, self.scale_type)
        x = (x / code_values(scales, self.scale_type)[:, :, None]).nan_to_num(0, 0, 0)
        zeros = [torch.full_like(steps, self.middle, dtype=torch.uint8)] * self.has_zeros
        return [self.pack(self._nearest(x).flatten(1)), output_scales, scales, *zeros]

    def _nearest(self, x: Tensor) -> Tensor:
        if self.code == "e4m3":
            return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        if self.code == "e2m1":
            return (torch.bucketize(x.abs(), x.new_tensor(_E2M1_EDGES)) + 8 * (x < 0)).byte()
        return (x.round() + self.middle).clamp(0, 2 * self.middle - 1).byte()


def code_values(codes: Tensor, kind: Code | ScaleType) -> Tensor:
    """As float32. Tables are avoided, since copying one to a GPU cannot be part of a graph."""
    if kind == "e4m3":
        return codes.view(torch.float8_e4m3fn).float()
    if kind == "e8m0":
        return (codes.int() << 23).view(torch.float32)
    if kind == "e2m1":  # in these bits of a float16 it stands for a 2^14th of its value
        wide = codes.short()
        return ((wide & 7) << 9 | (wide & 8) << 12).view(torch.float16).float() * 2**14
    return codes.float()


def _int4_steps(x: Tensor) -> Tensor:
    """Each group's step, by weighted least squares. Errors in its large weights count for more."""
    low, high = x.amin(2), x.amax(2)
    extremes = high.where(high > -low, low)
    x = x / -extremes.where(extremes != 0, 1)[:, :, None]
    importance = x.abs().add_(0.3)
    weighted = x * importance
    best_step, best_gain = torch.zeros_like(extremes), torch.zeros_like(extremes)
    for reach in _INT4_REACHES:
        codes = (x * reach).round_().clamp_(-8, 7)
        agreement = (codes * weighted).sum(2)
        step = agreement / codes.square_().mul_(importance).sum(2).clamp(min=1)
        is_better = step * agreement > best_gain
        best_step, best_gain = step.where(is_better, best_step), best_gain.maximum(step * agreement)
    return best_step * -extremes


def _stored_scales(steps: Tensor, kind: ScaleType) -> Tensor:
    if kind == "e8m0":
        return (steps.abs().log2().ceil() + 127).clamp(1, 254).byte()
    if kind == "e4m3":
        return steps.to(torch.float8_e4m3fn).view(torch.uint8)
    return steps.to(getattr(torch, kind))
