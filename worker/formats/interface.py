"""A weight format says how a matrix is read, sliced, counted and decoded to floats."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.worker.loading.weights import Weights


@dataclass(frozen=True, slots=True)
class Matrix:
    """An [outputs, inputs] weight.

    Each of its parts has one row for each output, so rows are cut and joined alike in any format.
    """

    format: "WeightFormat"
    parts: tuple[Tensor, ...]
    inputs: int

    @property
    def outputs(self) -> int:
        return len(self.parts[0])

    def rows(self, index: slice | Tensor) -> "Matrix":
        return replace(self, parts=tuple(part[index] for part in self.parts))

    def decode(self, dtype: torch.dtype) -> Tensor:
        return self.format.decode(self.parts)[:, : self.inputs].to(dtype)

    def copy_to(self, device: torch.device) -> "Matrix":
        """Its parts may have been views of a file."""
        dense = torch.contiguous_format
        parts = [part.detach().to(device, copy=True, memory_format=dense) for part in self.parts]
        return replace(self, parts=tuple(parts))


class Piece(NamedTuple):
    matrix: Matrix
    columns: Tensor | None = None  # int64; the input that each of the matrix's columns multiplies

    def lies_like(self, other: "Piece") -> bool:
        if self.columns is None or other.columns is None:
            return self.matrix.format == other.matrix.format and self.columns is other.columns
        return self.matrix.format == other.matrix.format and self.columns.equal(other.columns)


@dataclass(frozen=True, slots=True)
class Patchwork(Matrix):
    """Runs of rows that differ in format, or whose columns lie in an order of their own.

    It has no parts, and its format is that of its first piece.
    """

    pieces: tuple[Piece, ...]

    @property
    def outputs(self) -> int:
        return sum(piece.matrix.outputs for piece in self.pieces)

    def rows(self, index: slice | Tensor) -> Matrix:
        wanted = torch.arange(self.outputs, device="cpu")[index]
        starts = wanted.new_tensor([0, *accumulate(p.matrix.outputs for p in self.pieces)])
        owners, counts = torch.bucketize(wanted, starts[1:], right=True).unique_consecutive(
            return_counts=True
        )
        runs = zip(owners.tolist() or [0], wanted.split(counts.tolist() or [0]), strict=True)
        pieces = [
            self.pieces[owner]._replace(matrix=self.pieces[owner].matrix.rows(run - starts[owner]))
            for owner, run in runs
        ]
        return patched(pieces, self.inputs)

    def decode(self, dtype: torch.dtype) -> Tensor:
        decoded = []
        for matrix, columns in self.pieces:
            stored = matrix.decode(dtype)
            if columns is not None:  # a column that is only padding holds zeros
                stored = stored.new_zeros(len(stored), self.inputs).index_add_(1, columns, stored)
            decoded.append(stored)
        return torch.cat(decoded)


def pieces_of(matrix: Matrix) -> Sequence[Piece]:
    return matrix.pieces if isinstance(matrix, Patchwork) else [Piece(matrix)]


def patched(pieces: Iterable[Piece], inputs: int) -> Matrix:
    """The simplest matrix that has these pieces' outputs in turn."""
    runs: list[list[Piece]] = []
    for piece in pieces:
        if not (runs and piece.lies_like(runs[-1][0])):
            runs.append([])
        runs[-1].append(piece)
    first, *others = (run[0]._replace(matrix=_stacked([p.matrix for p in run])) for run in runs)
    if not others and first.columns is None:
        return first.matrix
    return Patchwork(first.matrix.format, (), inputs, (first, *others))


def join(matrices: Sequence[Matrix]) -> Matrix:
    """One after another's outputs."""
    return patched(chain.from_iterable(map(pieces_of, matrices)), matrices[0].inputs)


def _stacked(matrices: Sequence[Matrix]) -> Matrix:
    first, *others = matrices
    columns = zip(*(matrix.parts for matrix in matrices), strict=True)
    return replace(first, parts=tuple(map(torch.cat, columns))) if others else first


@dataclass(frozen=True)
class WeightFormat(ABC):
    dtype: torch.dtype  # the model's

    def read(
        self,
        weights: Weights,
        name: str,
        shape: Sequence[int],
        outputs: range | None = None,
        inputs: range | None = None,
    ) -> Matrix:
        """A slice of a weight. One that the checkpoint has quantized keeps its own format."""
        packed: Matrix | None = weights.packed(name, shape, outputs, inputs)
        return packed or self.encode(weights.read(name, shape, outputs, inputs))

    def for_tables(self) -> "WeightFormat":
        """What the embedding and the output projection are rounded to instead."""
        return self

    @abstractmethod
    def encode(self, weight: Tensor) -> Matrix: ...

    @abstractmethod
    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        """Floats of any width, perhaps with padding after the inputs. It must not wait for
        the device."""

    @abstractmethod
    def num_bytes(self, outputs: int, inputs: int) -> int: ...
