"""The plain data that the scheduler hands to the ranks, and the cache layout that it refers to."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from shoal.engine.cache.kinds import FULL, CacheKind, State

Ints = NDArray[np.int32]

NO_BLOCK = -1  # in a table, a block that fell out of its window; never to be read


def ints(values: object) -> Ints:
    return np.array(values, np.int32)


def _none() -> Ints:
    return np.zeros(0, np.int32)


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the ranks have made room for. The scheduler never asks for more."""

    num_blocks: int
    block_size: int
    max_model_len: int  # any one sequence this long fits the pool, with its attachment
    max_batch_tokens: int  # per step, attached tokens included
    max_scored_rows: int  # per step
    # Layers that share a block table are a group. All draw equal-sized blocks from one pool.
    groups: tuple[CacheKind, ...] = (FULL,)
    max_attached_len: int = 0  # less than `max_batch_tokens`; 0 if the model takes no attachment
    # If every sequence ends in the step that encodes it: a step that has so many tokens is full.
    # Only a long text takes it further.
    text_tokens: int = 0
    max_image_tokens: int = 0  # of one image; 0 if the model takes none
    feature_slots: int = 0  # tokens whose image features can be kept

    @property
    def state_blocks(self) -> int:
        """What each running sequence holds beside its tokens' KV."""
        return sum(kind.blocks for kind in self.groups if isinstance(kind, State))

    def blocks_for(self, num_tokens: int, attached_len: int = 0) -> int:
        """The most blocks that one sequence holds at once on its way to this length."""
        size, chunk, total = self.block_size, self.max_batch_tokens, 0
        for kind in self.groups:
            total += kind.most_blocks(kind.num_entries(num_tokens, attached_len), size, chunk)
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
    # Empty if the model takes no attachments.
    attached_lens: Ints  # [S]; the length of each sequence's attachment
    attached_starts: Ints  # [S + 1]; a sequence with a non-empty range is encoded in this step
    attached_ids: Ints
    # Empty if the model has no recurrent state. A sequence's table in that group lists the blocks
    # of the state that it goes on from, unless it starts at position 0. For each token, this has
    # the index in `block_ids` of the table to which the state after it is written, or -1.
    state_slots: Ints = field(default_factory=_none)
    # [N, 4], for each token that stands for part of an image: its row, the slot of its features,
    # and the positions by which it rotates for height and for width, if the model does that.
    image_tokens: Ints = field(default_factory=_none)
    # [T], or empty if all would be 0
    rotary_shifts: Ints = field(default_factory=_none)  # added to the position that it rotates by
    lookahead: Ints = field(default_factory=_none)  # how many of the next tokens it attends to
    # [S], or empty if no sequence has an adapter: the slot in which the ranks hold it, or -1
    adapter_slots: Ints = field(default_factory=_none)

    @property
    def rotary_positions(self) -> Ints:
        return self.positions + self.rotary_shifts if len(self.rotary_shifts) else self.positions

    def without_images(self) -> "StepPlan":
        return replace(self, image_tokens=_none(), rotary_shifts=_none(), lookahead=_none())
