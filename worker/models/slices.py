"""Reads one rank's slices of a checkpoint's layers into the kernels' own layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.worker.formats.interface import Matrix, WeightFormat, join
from shoal.worker.kernels.bodies import Merge
from shoal.worker.kernels.interface import Kernels, Linear
from shoal.worker.loading.weights import Weights
from shoal.worker.models.sharding import Division, shifted, split_width
from shoal.worker.models.vocabulary import VocabularySlice


class Part(NamedTuple):
    """One rank's outputs of a projection from the hidden state."""

    name: str
    width: int  # of the whole projection
    share: range


def stacked(names: Sequence[str], shares: Sequence[Sequence[range]], rank: int) -> list[Part]:
    """`shares` has every rank's, for each projection. A single name holds them all, end to end."""
    widths = [each[-1].stop for each in shares]
    if len(names) > 1:
        return list(map(Part, names, widths, [each[rank] for each in shares]))
    starts = accumulate(widths[:-1], initial=0)
    return [
        Part(names[0], sum(widths), shifted(each[rank], start))
        for each, start in zip(shares, starts, strict=True)
    ]


@dataclass(frozen=True, slots=True)
class Slices:
    """Projections between the hidden state and a width that the ranks divide."""

    weights: Weights
    format: WeightFormat
    kernels: Kernels
    hidden: int
    division: Division
    prefix: str = ""  # of every name

    def vector(self, name: str, length: int | None = None, share: range | None = None) -> Tensor:
        return self.keep(self.weights.read(self.prefix + name, [length or self.hidden], share))

    def floats(self, name: str, length: int, share: range | None = None) -> Tensor:
        """A vector that stays float32, whatever the model's dtype."""
        stored = self.weights.read(self.prefix + name, [length], share)
        return self.weights.keep(stored, self.kernels.device, torch.float32)

    def number(self, name: str) -> float:
        return self.weights.read(self.prefix + name, [1]).to(self.kernels.dtype).item()

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def keep(self, tensor: Tensor) -> Tensor:
        return self.weights.keep(tensor, self.kernels.device, self.kernels.dtype)

    def outward(self, *parts: Part, bias: bool, order: Tensor | None = None) -> Linear:
        """Projections from the hidden state, joined into one, with the outputs in this order."""
        matrix = join([self.rows(part) for part in parts])
        biases = self.biases(*parts) if bias else None
        if order is not None:
            matrix, biases = matrix.rows(order), None if biases is None else biases[order]
        return self.kernels.pack(matrix, biases)

    def gated(self, gate: Part, up: Part, *, bias: bool) -> Linear:
        biases = self.biases(gate, up) if bias else None
        return self.kernels.pack_gated(self.rows(gate), self.rows(up), biases)

    def inward(self, name: str, shares: Sequence[range], *, bias: bool) -> Merge:
        """The projection to the hidden state, from columns of which each rank has a share."""
        linear = self.kernels.pack(*self.merging(name, shares[-1].stop, shares, bias=bias))
        return Merge(linear, self.division.merge_widths(self.hidden, shares))

    def merging(
        self, name: str, width: int, shares: Sequence[range], *, bias: bool
    ) -> tuple[Matrix, Tensor | None]:
        """Its weight and bias. The shares may be only some of the `width` columns stored."""
        rank, size = self.division.rank, self.division.size
        stored = (self.weights, f"{self.prefix}{name}.weight", [self.hidden, width])
        if not self.division.exact:  # the ranks' results are summed, so one has the bias
            own_bias = self.vector(f"{name}.bias") if bias and rank == 0 else None
            return self.format.read(*stored, None, shares[rank]), own_bias
        outputs, inputs = (
            split_width(self.hidden, size)[rank],
            range(shares[0].start, shares[-1].stop),
        )
        own_bias = self.vector(f"{name}.bias", share=outputs) if bias else None
        return self.format.read(*stored, outputs, inputs), own_bias

    def tables(
        self,
        names: Sequence[str],
        vocabulary: VocabularySlice,
        *,
        tied: bool,
        head_bias: Tensor | None = None,
    ) -> list[Linear]:
        """Embeddings, then the output projection, by their whole names. Tied ones are one."""
        if tied:
            stored = self.weights.tied([f"{name}.weight" for name in names])
            names = [name.removesuffix(".weight") for name in stored]
        packed = {
            name: self.kernels.pack(
                self.rows(Part(name, vocabulary.size, vocabulary.tokens)),
                self.keep(head_bias) if head_bias is not None and name == names[-1] else None,
            )
            for name in dict.fromkeys(names)
        }
        return [packed[name] for name in names]

    def rows(self, part: Part) -> Matrix:
        name, shape = f"{self.prefix}{part.name}.weight", [part.width, self.hidden]
        return self.format.read(self.weights, name, shape, part.share)

    def biases(self, *parts: Part) -> Tensor:
        return torch.cat(
            [self.vector(f"{name}.bias", width, share) for name, width, share in parts]
        )
