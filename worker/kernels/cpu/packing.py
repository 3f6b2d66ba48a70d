"""Lays weights out in the order that the kernels read them, on huge pages."""

import mmap
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from shoal.worker.kernels.cpu import library
from shoal.worker.kernels.interface import Linear, quantize_rows

STRIP, CHUNK = 32, 32  # outputs and inputs are padded to these, as in csrc/tile.h
_HUGE_PAGE, _SLAB, _CACHE_LINE = 2 << 20, 64 << 20, 64
_ROWS_AT_ONCE = 32 * STRIP  # bounds the copies that packing makes


@dataclass(frozen=True, slots=True)
class PackedLinear(Linear):
    native: library.Linear = field(kw_only=True)


class Packer:
    """Weights lie end to end in large mappings, since most are smaller than a huge page."""

    def __init__(self, dtype: torch.dtype, quantize: bool) -> None:
        self._dtype, self._quantize = dtype, quantize
        self._stored_dtype = torch.int8 if quantize else dtype
        self._free = torch.empty(0, dtype=torch.uint8)

    @torch.no_grad()
    def pack(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        outputs, inputs = weight.shape
        height, width = _round_up(outputs, STRIP), _round_up(inputs, CHUNK)
        packed = self._allocate(height * width).view(height // STRIP, width, STRIP)
        scale = torch.ones(height) if self._quantize else None
        for start in range(0, outputs if inputs else 0, _ROWS_AT_ONCE):
            rows = weight[start : start + _ROWS_AT_ONCE].to("cpu", self._dtype)
            if scale is not None:
                rows, scale[start : start + len(rows)] = quantize_rows(rows)
            _fill(packed[start // STRIP : (start + _ROWS_AT_ONCE) // STRIP], rows)
        if bias is not None:
            bias = _pad(bias.to("cpu", self._dtype).float(), height)
        pointers = (None if t is None else t.data_ptr() for t in (packed, scale, bias))
        native = library.Linear(*pointers, inputs, outputs, library.TYPES[packed.dtype])
        return PackedLinear(packed, bias, inputs, outputs, scale, native=native)

    def pack_gated(self, gate: Tensor, up: Tensor, bias: Tensor | None) -> PackedLinear:
        """Each strip gets some outputs' gates and the values that they multiply."""
        if bias is not None:
            bias = _interleave(*bias.tensor_split(2))
        packed = self.pack(_interleave(gate, up), bias)
        packed.native.outputs = outputs = 2 * len(gate)
        return replace(packed, out_features=outputs)

    def _allocate(self, elements: int) -> Tensor:
        size = elements * self._stored_dtype.itemsize
        if size > len(self._free):
            # Pages that are never touched cost nothing, so the rest of the last slab is no loss.
            pages = mmap.mmap(-1, max(size, _SLAB) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            slab = torch.frombuffer(pages, dtype=torch.uint8)
            self._free = slab[-slab.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[_round_up(size, _CACHE_LINE) :]
        return taken.view(self._stored_dtype)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _pad(x: Tensor, *shape: int) -> Tensor:
    padded = x.new_zeros(shape)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def _fill(strips: Tensor, rows: Tensor) -> None:
    count, width, _ = strips.shape
    rows = _pad(rows, count * STRIP, width)
    if rows.dtype == torch.bfloat16:  # neighbouring inputs stay together, as one 32-bit word
        strips, rows = strips.view(-1).view(torch.int32), rows.view(torch.int32)
    strips.view(count, -1, STRIP).copy_(rows.view(count, STRIP, -1).mT)


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    half, rest = STRIP // 2, gate.shape[1:]
    height = _round_up(len(gate), half)
    parts = [_pad(part, height, *rest).view(height // half, half, *rest) for part in (gate, up)]
    return torch.stack(parts, 1).view(2 * height, *rest)
