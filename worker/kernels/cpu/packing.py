"""Gives weights a home on huge pages, and has the library lay them out there."""

import mmap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.int8 import Int8
from shoal.worker.formats.interface import Matrix
from shoal.worker.kernels.cpu.library import CPU, TYPES, Routines, constants, ffi, pointer
from shoal.worker.kernels.operands import ExpertStack, ExpertWeight, Linear

STRIP = 32  # outputs that are computed together, as in csrc/weights.h
_CODED_CHUNK = 64  # the inputs of codes are padded to a multiple of it, as there too
_STEP = 16  # inputs, as in csrc/codes.h
_HUGE_PAGE, _SLAB, _CACHE_LINE = 2 << 20, 64 << 20, 64
_ROWS_AT_ONCE = 32 * STRIP  # bounds the copies that packing makes


@dataclass(frozen=True, slots=True)
class PackedLinear(Linear):
    native: Any  # the library's `Linear *`, which points into those below
    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None
    of_groups: tuple[Tensor, ...]  # scales and zeros, if it has them: [strips, groups, STRIP]
    is_interleaved: bool = False  # whether each strip has gates, and then what they multiply
    adapters: Any = None  # the library's `Adapters *`, if they may change it


def can_pack(form: Grouped) -> bool:
    return (form.group or 0) % _STEP == 0 and (form.code.startswith("int") or not form.has_zeros)


class Packer:
    """Weights lie end to end in large mappings, since most are smaller than a huge page."""

    def __init__(self, routines: Routines, threads: int, dtype: torch.dtype) -> None:
        self._routines, self._threads, self._dtype = routines, threads, dtype
        self._free = torch.empty(0, dtype=torch.uint8, device=CPU)

    def pack(self, matrix: Matrix, bias: Tensor | None) -> PackedLinear:
        packed = self._blank(matrix, matrix.outputs, has_bias=bias is not None)
        self._fill(packed, 0, matrix, bias)
        return packed

    def pack_gated(self, gate: Matrix, up: Matrix, bias: Tensor | None) -> PackedLinear:
        packed = self.pack(*_gated(gate, up, bias))
        packed.native.outputs = outputs = 2 * gate.outputs
        return replace(packed, out_features=outputs, is_interleaved=True)

    def pack_experts(self, count: int, experts: Iterable[ExpertWeight]) -> ExpertStack:
        """One weight, in which each expert starts a strip."""
        for index, expert in enumerate(experts):
            (matrix, *up), bias = expert.matrices, expert.bias
            outputs = sum(each.outputs for each in expert.matrices)
            if up:
                matrix, bias = _gated(matrix, up[0], bias)
            height = _round_up(matrix.outputs, STRIP)
            if index == 0:
                packed = self._blank(matrix, count * height, has_bias=bias is not None)
            self._fill(packed, index * height, matrix, bias)
        return ExpertStack(replace(packed, is_interleaved=bool(up)), count, outputs)

    def _blank(self, like: Matrix, outputs: int, *, has_bias: bool) -> PackedLinear:
        form = Grouped(like.format.dtype, "int8") if isinstance(like.format, Int8) else like.format
        native = ffi.new("Linear *", {"inputs": like.inputs, "outputs": outputs})
        height, of_groups = _round_up(outputs, STRIP), []
        if isinstance(form, Grouped):
            groups = -(-_round_up(like.inputs, _CODED_CHUNK) // form.group) if form.group else 0
            for part in like.parts[2:]:
                room = self._allocate(height * groups * part.dtype.itemsize).view(part.dtype)
                of_groups.append(room.view(height // STRIP, groups, STRIP))
            native.coding = {
                "code": getattr(constants, f"CODE_{form.code.upper()}"),
                "scale_type": getattr(constants, f"SCALE_{form.scale_type.upper()}"),
                "group": form.group or 0,
                "groups": groups,
                "may_round": self._dtype != torch.float32,
            } | dict(zip(("scales", "zeros"), map(pointer, of_groups), strict=False))
        else:
            native.type = TYPES[like.parts[0].dtype]
        weight = self._allocate(self._routines.packed_bytes(native))
        scale, bias = (
            torch.zeros(height, dtype=torch.float32, device=CPU) if wanted else None
            for wanted in (len(like.parts) > 1, has_bias)
        )
        native.weight, native.scale, native.bias = map(pointer, (weight, scale, bias))
        return PackedLinear(like.inputs, outputs, native, weight, scale, bias, tuple(of_groups))

    @torch.no_grad()
    def _fill(self, packed: PackedLinear, first: int, matrix: Matrix, bias: Tensor | None) -> None:
        (values, *scales), own = matrix.parts, slice(first, first + matrix.outputs)
        if packed.scale is not None:
            packed.scale[own] = scales[0]
        if packed.bias is not None and bias is not None:
            packed.bias[own] = bias.to(self._dtype)
        for whole, part in zip(packed.of_groups, scales[1:], strict=True):
            strips, groups = -(-len(part) // STRIP), min(part.shape[1], whole.shape[1])
            by_strip = _pad(part[:, :groups], strips * STRIP).reshape(strips, STRIP, groups)
            whole[first // STRIP :][:strips, :groups] = by_strip.mT
        for start in range(0, matrix.outputs, _ROWS_AT_ONCE):
            rows = values[start : start + _ROWS_AT_ONCE].to(CPU).contiguous()
            if isinstance(matrix.format, Int8):  # codes count from the bottom of their range
                rows = rows.view(torch.uint8) ^ 0x80
            plain = (pointer(rows), rows.shape[1] * rows.dtype.itemsize, packed.native.type)
            self._routines.pack(self._threads, packed.native, first + start, [plain], len(rows))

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


def _gated(gate: Matrix, up: Matrix, bias: Tensor | None) -> tuple[Matrix, Tensor | None]:
    """Each strip gets some outputs' gates and the values that they multiply."""
    matrix = replace(gate, parts=tuple(map(interleave, gate.parts, up.parts)))
    return matrix, None if bias is None else interleave(*bias.tensor_split(2))


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    half, rest = STRIP // 2, gate.shape[1:]
    height = _round_up(len(gate), half)
    parts = [_pad(part, height).unflatten(0, (height // half, half)) for part in (gate, up)]
    return torch.stack(parts, 1).reshape(2 * height, *rest)
