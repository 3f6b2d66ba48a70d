"""Gives weights a home on huge pages, and has the library lay them out there."""

import mmap
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shoal.worker.formats.interface import Matrix
from shoal.worker.kernels.cpu.library import CPU, TYPES, Routines, ffi, pointer
from shoal.worker.kernels.interface import Linear

STRIP = 32  # outputs that are computed together, as in csrc/weights.h
_HUGE_PAGE, _SLAB, _CACHE_LINE = 2 << 20, 64 << 20, 64
_ROWS_AT_ONCE = 32 * STRIP  # bounds the copies that packing makes


@dataclass(frozen=True, slots=True)
class PackedLinear(Linear):
    native: Any  # the library's `Linear *`, which points into the three below
    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None


class Packer:
    """Weights lie end to end in large mappings, since most are smaller than a huge page."""

    def __init__(self, routines: Routines, threads: int, dtype: torch.dtype) -> None:
        self._routines, self._threads, self._dtype = routines, threads, dtype
        self._free = torch.empty(0, dtype=torch.uint8, device=CPU)

    @torch.no_grad()
    def pack(self, matrix: Matrix, bias: Tensor | None) -> PackedLinear:
        """The matrix's parts are its values and, for integers, a scale for each output."""
        (values, *scales), inputs, outputs = matrix.parts, matrix.inputs, matrix.outputs
        height, kind = _round_up(outputs, STRIP), TYPES[values.dtype]
        native = ffi.new("Linear *", {"inputs": inputs, "outputs": outputs, "type": kind})
        packed = self._allocate(self._routines.packed_bytes(native))
        scale = _pad(scales[0].to(CPU, copy=True), height) if scales else None
        if bias is not None:
            bias = _pad(bias.to(CPU, self._dtype, copy=True).float(), height).contiguous()
        native.weight, native.scale, native.bias = map(pointer, (packed, scale, bias))
        for start in range(0, outputs, _ROWS_AT_ONCE):
            rows = values[start : start + _ROWS_AT_ONCE].to(CPU).contiguous()
            plain = (pointer(rows), inputs * rows.dtype.itemsize, kind)
            self._routines.pack(self._threads, native, start, [plain], len(rows))
        return PackedLinear(inputs, outputs, native, packed, scale, bias)

    def pack_gated(self, gate: Matrix, up: Matrix, bias: Tensor | None) -> PackedLinear:
        """Each strip gets some outputs' gates and the values that they multiply."""
        if bias is not None:
            bias = _interleave(*bias.tensor_split(2))
        packed = self.pack(replace(gate, parts=tuple(map(_interleave, gate.parts, up.parts))), bias)
        packed.native.outputs = outputs = 2 * gate.outputs
        return replace(packed, out_features=outputs)

    def _allocate(self, size: int) -> Tensor:
        if size > len(self._free):
            # Pages that are never touched cost nothing, so the rest of the last slab is no loss.
            pages = mmap.mmap(-1, max(size, _SLAB) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            slab = torch.frombuffer(pages, dtype=torch.uint8)
            self._free = slab[-slab.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[_round_up(size, _CACHE_LINE) :]
        return taken


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _pad(x: Tensor, length: int) -> Tensor:
    return torch.cat([x, x.new_zeros(length - len(x), *x.shape[1:])]) if length > len(x) else x


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    half, rest = STRIP // 2, gate.shape[1:]
    height = _round_up(len(gate), half)
    parts = [_pad(part, height).unflatten(0, (height // half, half)) for part in (gate, up)]
    return torch.stack(parts, 1).reshape(2 * height, *rest)
