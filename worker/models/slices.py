"""Reads one rank's slices of a checkpoint's layers into the kernels' own layout."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.engine.errors import SetupError
from shoal.worker.formats.interface import Matrix, Patchwork, WeightFormat, join, pieces_of
from shoal.worker.kernels.bodies import Merge
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.low_rank.sites import Origin, SiteUse, StoredPart
from shoal.worker.kernels.operands import ExpertStack, ExpertWeight, Linear
from shoal.worker.loading.weights import Weights
from shoal.worker.models.sharding import Division, shifted
from shoal.worker.models.vocabulary import VocabularySlice

_STACKED_ROWS = 32  # a multiple of what any back end pads an expert's rows to
_TABLE_ROWS_AT_ONCE = 2048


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
    adaptable: bool = False  # whether LoRA adapters may change what is read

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
        return self.adapt(self.kernels.pack(matrix, biases), *map(self.stored, parts), order=order)

    def gated(self, gate: Part, up: Part, *, bias: bool) -> Linear:
        biases = self.biases(gate, up) if bias else None
        linear = self.kernels.pack_gated(self.rows(gate), self.rows(up), biases)
        return self.adapt(linear, self.stored(gate), self.stored(up))

    def inward(self, name: str, shares: Sequence[range], *, bias: bool) -> Merge:
        """The projection to the hidden state, from columns of which each rank has a share."""
        linear = self.kernels.pack(*self.merging(name, shares[-1].stop, shares, bias=bias))
        outputs, inputs = self.division.merge_part(self.hidden, shares)
        shape = (self.hidden, shares[-1].stop)
        linear = self.adapt(
            linear, StoredPart(f"{self.prefix}{name}.weight", shape, outputs, inputs)
        )
        return Merge(linear, self.division.merge_widths(self.hidden, shares))

    def merging(
        self, name: str, width: int, shares: Sequence[range], *, bias: bool
    ) -> tuple[Matrix, Tensor | None]:
        """Its weight and bias. The shares may be only some of the `width` columns stored."""
        outputs, inputs = self.division.merge_part(self.hidden, shares)
        # Where the ranks' results are summed, one of them has the bias.
        has_bias = bias and (self.division.exact or self.division.rank == 0)
        own_bias = self.vector(f"{name}.bias", share=outputs) if has_bias else None
        stored = (self.weights, f"{self.prefix}{name}.weight", [self.hidden, width])
        return self.format.read(*stored, outputs if self.division.exact else None, inputs), own_bias

    def stored(self, part: Part) -> StoredPart:
        name = f"{self.prefix}{part.name}.weight"
        return StoredPart(name, (part.width, self.hidden), part.share, range(self.hidden))

    def adapt(
        self,
        linear: Linear,
        *parts: StoredPart,
        order: Tensor | None = None,
        use: SiteUse = "tokens",
    ) -> Linear:
        """Let adapters change a weight that was read from these parts."""
        if not self.adaptable:
            return linear
        return self.kernels.adapters.attach(linear, Origin.joining(parts, order, use))

    def adapt_stack(
        self, stack: ExpertStack, parts: Callable[[int], Sequence[StoredPart]]
    ) -> ExpertStack:
        if not self.adaptable:
            return stack
        return self.kernels.adapters.attach_stack(stack, Origin(parts, stack.outputs))

    def adapt_embedding(self, table: Linear, name: str, shape: Sequence[int], own: range) -> Linear:
        part = StoredPart(name, (shape[0], shape[1]), own, range(self.hidden), is_transposed=True)
        return self.adapt(table, part, use="lookup")

    def experts(self, count: int, experts: Iterable[ExpertWeight]) -> ExpertStack:
        """They run as one product, so they must have one format. Each may order its inputs."""
        layouts, orders = set(), []

        def in_one_format() -> Iterator[ExpertWeight]:
            for expert in experts:
                first, *others = pieces = [
                    p for matrix in expert.matrices for p in pieces_of(matrix)
                ]
                layouts.add((first.matrix.format, first.matrix.inputs, first.columns is None))
                if len(layouts) > 1 or not all(map(first.lies_like, others)):
                    raise SetupError(f"the experts of {self.prefix[:-1]!r} are not quantized alike")
                orders.extend([] if first.columns is None else [first.columns])
                yield replace(expert, matrices=[piece.matrix for piece in pieces])

        stack = self.kernels.pack_experts(count, in_one_format())
        return (
            replace(stack, columns=torch.stack(orders).to(self.kernels.device)) if orders else stack
        )

    def tables(
        self,
        names: Sequence[str],
        vocabulary: VocabularySlice,
        *,
        tied: bool,
        head_bias: Tensor | None = None,
    ) -> list[Linear]:
        """Embeddings, then the output projection, by their whole names. Tied ones are one."""
        *embeddings, head = names
        if tied:
            stored = self.weights.tied([f"{name}.weight" for name in names])
            names = [name.removesuffix(".weight") for name in stored]
        packed = {
            name: self.table(
                f"{name}.weight",
                [vocabulary.size, self.hidden],
                vocabulary.tokens,
                self.keep(head_bias) if head_bias is not None and name == names[-1] else None,
            )
            for name in dict.fromkeys(names)
        }
        shape, own = (vocabulary.size, self.hidden), vocabulary.tokens
        looked_up = zip(names, embeddings, strict=False)
        projected = StoredPart(f"{head}.weight", shape, own, range(self.hidden))
        return [
            *(
                self.adapt_embedding(packed[n], f"{as_named}.weight", shape, own)
                for n, as_named in looked_up
            ),
            self.adapt(packed[names[-1]], projected, use="scored"),
        ]

    def table(self, name: str, shape: list[int], tokens: range, bias: Tensor | None) -> Linear:
        """The first `hidden` columns of these rows.

        A table may outweigh all the layers, and should not be held twice. So where its rows divide
        into equal runs, it is stacked from those, as experts are.
        """
        form, columns = self.format.for_tables(), range(self.hidden)

        def read(run: slice) -> Matrix:
            return form.read(self.weights, self.prefix + name, shape, tokens[run], columns)

        heights = range(_TABLE_ROWS_AT_ONCE, 0, -_STACKED_ROWS)
        height = next((each for each in heights if not len(tokens) % each), len(tokens))
        if height >= len(tokens) or isinstance(read(slice(1)), Patchwork):
            return self.kernels.pack(read(slice(None)), bias)
        runs = [slice(start, start + height) for start in range(0, len(tokens), height)]
        experts = (ExpertWeight([read(run)], None if bias is None else bias[run]) for run in runs)
        return self.kernels.pack_experts(len(runs), experts).linear

    def rows(self, part: Part) -> Matrix:
        name, shape = f"{self.prefix}{part.name}.weight", [part.width, self.hidden]
        return self.format.read(self.weights, name, shape, part.share)

    def biases(self, *parts: Part) -> Tensor:
        return torch.cat(
            [self.vector(f"{name}.bias", width, share) for name, width, share in parts]
        )
