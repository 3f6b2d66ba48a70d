"""Reads one rank's slices of a checkpoint's layers into the kernels' own layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.worker.kernels.interface import Kernels, Linear
from shoal.worker.models.vocabulary import Vocabulary
from shoal.worker.weights import Weights

Part = tuple[str, int, range]  # a projection's name, its whole width, and this rank's share


class Slices:
    """Projections between the hidden state and a width that the ranks divide."""

    def __init__(self, weights: Weights, kernels: Kernels, hidden: int, rank: int) -> None:
        self.weights, self.kernels, self.hidden, self.rank = weights, kernels, hidden, rank

    def vector(self, name: str, length: int | None = None) -> Tensor:
        return self.keep(self.weights.read(name, [length or self.hidden]))

    def keep(self, tensor: Tensor) -> Tensor:
        return self.weights.keep(tensor, self.kernels.device, self.kernels.dtype)

    def outward(self, *parts: Part, bias: bool) -> Linear:
        """Projections from the hidden state, joined into one."""
        matrices = [self._rows(part) for part in parts]
        weight = matrices[0] if len(parts) == 1 else torch.cat(matrices)
        return self.kernels.pack(weight, self._biases(*parts) if bias else None)

    def gated(self, gate: Part, up: Part, *, bias: bool) -> Linear:
        biases = self._biases(gate, up) if bias else None
        return self.kernels.pack_gated(self._rows(gate), self._rows(up), biases)

    def inward(self, part: Part, *, bias: bool) -> Linear:
        """A projection to the hidden state. The ranks' results are summed, so one has the bias."""
        name, width, share = part
        weight = self.weights.read(f"{name}.weight", [self.hidden, width], None, share)
        own_bias = self.vector(f"{name}.bias") if bias and self.rank == 0 else None
        return self.kernels.pack(weight, own_bias)

    def tables(
        self,
        names: Sequence[str],
        vocabulary: Vocabulary,
        *,
        tied: bool,
        head_bias: Tensor | None = None,
    ) -> list[Linear]:
        """Embeddings, then the output projection. Those that are tied are stored once."""
        if tied:
            names = [
                name.removesuffix(".weight")
                for name in self.weights.tied([f"{name}.weight" for name in names])
            ]
        packed = {
            name: self.kernels.pack(
                self._rows((name, vocabulary.size, vocabulary.tokens)),
                self.keep(head_bias) if head_bias is not None and name == names[-1] else None,
            )
            for name in dict.fromkeys(names)
        }
        return [packed[name] for name in names]

    def _rows(self, part: Part) -> Tensor:
        name, width, share = part
        return self.weights.read(f"{name}.weight", [width, self.hidden], share)

    def _biases(self, *parts: Part) -> Tensor:
        biases = [self.weights.read(f"{name}.bias", [width], share) for name, width, share in parts]
        return self.keep(torch.cat(biases))
