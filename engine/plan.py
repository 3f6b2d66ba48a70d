"""The plain data that the scheduler hands to the ranks, and the cache layout that it refers to."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

NO_BLOCK = -1  # in a table, a block that fell out of its window; never to be read


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers that share a block table. All groups draw equal-sized blocks from one pool."""

    window: int | None = None  # position p attends to (p - window, p]
    cross: bool = False  # holds the KV of the encoder's output, not of the sequence

    def within(self, context: int) -> "CacheGroup":
        """A window that no sequence can outgrow gives no block back."""
        return CacheGroup() if self.window and self.window >= context else self


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the ranks have made room for. The scheduler never asks for more."""

    num_blocks: int
    block_size: int
    max_model_len: int  # any one sequence this long fits the pool, with its source
    max_batch_tokens: int  # per step, source tokens included
    max_scored_rows: int  # per step
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    max_source_len: int = 0  # encoder-decoder only; less than `max_batch_tokens`

    def blocks_for(self, num_tokens: int, source_len: int = 0) -> int:
        """The most blocks that one sequence holds at once on its way to this length."""
        size, total = self.block_size, 0
        for group in self.groups:
            blocks = -(-(source_len if group.cross else num_tokens) // size)
            if group.window is not None:  # a window, a chunk, and a part of a block at each end
                blocks = min(blocks, (group.window + self.max_batch_tokens) // size + 3)
            total += blocks
        return total


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One forward pass over T packed tokens of S sequences, in G cache groups.

    Ranks first apply `copies`. Each layer then writes the KV of all T tokens before it attends.
    Sequence s keeps position p of group g in block `block_ids[table_starts[g, s] + p // size]`.
    """

    token_ids: Ints  # [T]; a negative value v is element `-1 - v` of the tokens last sampled
    positions: Ints  # [T]; consecutive within a sequence
    query_starts: Ints  # [S + 1]; sequence s has tokens query_starts[s] : query_starts[s + 1]
    context_lens: Ints  # [S]; the last position + 1
    block_ids: Ints  # every block table, end to end
    table_starts: Ints  # [G, S]
    copies: Ints  # [C, 2]; (source, target) blocks; no block is both
    scored_rows: Ints  # [R], ascending; the tokens whose logits are wanted; may be empty
    # Encoder-decoder only, and otherwise empty.
    source_lens: Ints  # [S]; the length of each sequence's cross-attention KV
    source_starts: Ints  # [S + 1]; a sequence with a non-empty range is encoded in this step
    source_ids: Ints
