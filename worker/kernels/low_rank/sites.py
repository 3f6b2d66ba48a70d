"""A site is a weight that adapters may change, with where in the checkpoint its rows come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from torch import Tensor

PANEL = 16  # columns of `down` that lie together
MAX_RANK = 512

# A site's rows are a step's tokens, its scored rows, or token ids to look up.
SiteUse = Literal["tokens", "scored", "lookup"]


class StoredPart(NamedTuple):
    """Some of an [outputs, inputs] tensor, which gives a site's outputs from `at` on."""

    name: str
    shape: tuple[int, int]
    rows: range
    columns: range
    at: int = 0
    expert: tuple[int, int] | None = None  # if the tensor is a stack: which, and of how many
    is_transposed: bool = False  # whether the site's outputs are these columns instead

    @property
    def outputs(self) -> slice:
        return slice(self.at, self.at + len(self.columns if self.is_transposed else self.rows))


@dataclass(frozen=True, slots=True)
class Origin:
    """`parts` gives those of each expert. Several names for the same weight may overlap."""

    parts: Callable[[int], Sequence[StoredPart]]
    outputs: int  # of one expert's parts
    order: Tensor | None = None  # which of those each of the site's is, or -1 for padding
    columns: Tensor | None = None  # [experts, the site's inputs], as in a `Piece`
    experts: int = 1
    elsewhere: int = 0  # further experts that only other ranks hold
    use: SiteUse = "tokens"

    @classmethod
    def joining(
        cls, parts: Sequence[StoredPart], order: Tensor | None = None, use: SiteUse = "tokens"
    ) -> "Origin":
        """Of a plain weight whose outputs are those of each part in turn."""
        placed = end_to_end(parts)
        return cls(lambda _: placed, placed[-1].outputs.stop, order, use=use)

    def of_expert(self, index: int) -> "Origin":
        """For an expert that is a weight of its own. The first answers for the absent ones."""
        parts, others = self.parts, self.experts + self.elsewhere - 1
        return replace(
            self, parts=lambda e: parts(index + e), experts=1, elsewhere=0 if index else others
        )


def end_to_end(parts: Sequence[StoredPart]) -> list[StoredPart]:
    placed: list[StoredPart] = []
    for part in parts:
        placed.append(part._replace(at=placed[-1].outputs.stop if placed else 0))
    return placed


class LowRank(NamedTuple):
    """What one adapter adds to one expert of a site.

    A row's inputs times `down` are its latents. Each group of outputs reads only a window of
    those, since projections that are joined have latents of their own.
    """

    down: Tensor  # [latents / PANEL, inputs rounded up to even, PANEL]
    up: Tensor  # [groups, window, the site's `group`]
    starts: Tensor  # int32 [groups], even: where each window starts


class AdapterSite:
    def __init__(self, number: int, origin: Origin, inputs: int, group: int | None) -> None:
        self.number, self.origin, self.inputs = number, origin, inputs
        self.outputs = origin.outputs if origin.order is None else len(origin.order)
        self.is_native = group is not None  # whether the back end's own products apply it
        self.group = group or 64
        self.changes: dict[int, Sequence[LowRank | None]] = {}  # by slot, for each expert

    @cached_property
    def most_latents(self) -> int:
        """Under any adapter. Shared experts, which come last, may have other tensors."""
        experts = {0, self.origin.experts - 1}
        return MAX_RANK * max(len({part.name for part in self.origin.parts(e)}) for e in experts)
