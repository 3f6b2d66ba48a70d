"""Adapters for the C library, whose products apply them with no further call."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.worker.kernels.cpu.library import CPU, TYPES, ffi, pointer
from shoal.worker.kernels.cpu.packing import STRIP, PackedLinear, interleave
from shoal.worker.kernels.low_rank.bank import AdapterBank, RowSlots
from shoal.worker.kernels.low_rank.sites import PANEL, AdapterSite, Origin
from shoal.worker.kernels.operands import Linear, PiecedLinear


class CpuAdapterBank(AdapterBank):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(CPU, dtype)
        self._native = ffi.new("Adapters *", {"type": TYPES[dtype]})

    def attach(self, linear: Linear, origin: Origin) -> Linear:
        if isinstance(linear, PiecedLinear) and origin.use != "lookup":
            return self._attach_pieces(linear, origin)
        if not isinstance(linear, PackedLinear):
            return super().attach(linear, origin)
        if linear.is_interleaved:  # counting from 1, as its padding is zeros
            origin = replace(origin, order=interleave(*(_order(origin) + 1).tensor_split(2)) - 1)
        elif missing := -(origin.outputs if origin.order is None else len(origin.order)) % STRIP:
            origin = replace(origin, order=F.pad(_order(origin), (0, missing), value=-1))
        inputs = linear.out_features if origin.use == "lookup" else linear.in_features
        native = ffi.new("Linear *", linear.native[0])  # a tied table is two sites
        native.adapters, native.site = self._native, self._add_site(origin, inputs, PANEL).number
        return replace(linear, native=native, adapters=self._native)

    def _attach_pieces(self, linear: PiecedLinear, origin: Origin) -> Linear:
        orders = _order(origin).split([piece.out_features for piece, _ in linear.pieces])
        pieces = []
        for (piece, columns), order in zip(linear.pieces, orders, strict=True):
            own = replace(origin, order=order, columns=None if columns is None else columns[None])
            pieces.append((self.attach(piece, own), columns))
        return replace(linear, pieces=pieces)

    def open(self, slots: int) -> None:
        super().open(slots)
        self._native.table, self._native.slots = pointer(self.table), slots

    def select(self, rows: RowSlots | None) -> None:
        super().select(rows)
        native = self._native
        native.token_slots, native.scored_slots = map(pointer, rows or (None, None))
        native.tokens, native.scored = map(len, rows or ((), ()))

    def _stored(self, site: AdapterSite, matrix: Tensor) -> Tensor:
        if site.is_native and self._dtype == torch.bfloat16:
            return torch.unflatten(matrix, 1, (-1, 2)).mT
        return matrix


def _order(origin: Origin) -> Tensor:
    return torch.arange(origin.outputs, device=CPU) if origin.order is None else origin.order
