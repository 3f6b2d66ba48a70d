"""A sequence is its tokens and how many of them are computed.

Prefill, decode, prefix hits, preemption and speculation all just close that gap.
"""

from array import array
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from shoal.engine.inputs import BlockHash, Inputs
from shoal.engine.scheduling.share import ONE_SHARE, FairShare

by_rank = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Account:
    """What one tenant has had of a replica."""

    share: FairShare
    served: float = 0.0  # tokens, over its weight
    has_backlog: bool = False  # prompts that wait, or are part-way through
    num_sequences: int = 0
    width: int = 0  # of its running requests


@dataclass(eq=False, slots=True)
class Ticket:
    """A request, as the scheduler and its policy see it."""

    prompt_len: int
    max_new_tokens: int
    priority: int = 0
    share: FairShare = ONE_SHARE
    width: int = 1  # the sequences that it will have at once

    # The scheduler fills in the rest.
    account: Account = field(init=False)
    arrival: int = -1  # counts requests
    arrival_step: int = 0
    rank: Any = None  # the policy's sort key
    cached_tokens: int | None = None  # None until its first step
    num_running: int = 0  # its sequences that hold blocks
    crowded_out_tokens: int = 0  # KV given up because its own sequences do not fit together


@dataclass(eq=False, slots=True)
class Sequence:
    ticket: Ticket
    inputs: Inputs  # its own copy, whose tokens grow
    token_ids: list[int]  # that same list
    score_from: int  # the first position whose logits are still wanted
    attached_len: int = 0
    num_tentative: int = 0  # trailing tokens that may yet change: drafts, or one not yet read

    # The scheduler's state
    rank: Any = None
    usual_turn: tuple[bool, Any, Any] = (True, None, None)  # as a decode that can wait
    num_computed: int = 0
    last_step: int = 0
    expected_hit: int = 0  # the tokens that were cached when that was last looked up

    # The cache's state
    tables: list["array[int]"] = field(default_factory=list)  # per group; none while it waits
    hashes: list[BlockHash] = field(default_factory=list)  # of its leading full blocks
    num_sealed: int = 0  # leading blocks that are full, final and offered to the prefix cache
    writable_until: int = 0  # it alone owns room for the positions before this
    # Of a model with recurrent layers. Positions count the tokens that a state has taken in.
    states: dict[int, int] = field(default_factory=dict)  # the bundles that it holds, by position
    resume_points: tuple[int, ...] = ()  # where a later request is likely to go on from
    last_saved: int = 0  # the position of the latest state that it offered to the prefix cache

    @property
    def wants_step(self) -> bool:
        """False while it has been scored and waits for its next token."""
        return self.score_from < len(self.token_ids)

    @property
    def is_prefilling(self) -> bool:
        return self.num_computed < self.score_from or not self.tables

    @property
    def num_uncomputed(self) -> int:
        if self.tables:
            return len(self.token_ids) - self.num_computed
        return len(self.token_ids) - self.expected_hit + self.attached_len

    @property
    def num_certain(self) -> int:
        """The tokens that cannot be rolled back. A stand-in is one, though it is not known yet."""
        return len(self.token_ids) - (0 if self.token_ids[-1] < 0 else self.num_tentative)

    def append(self, token_id: int) -> None:
        """Add a final token. It takes the place of a stand-in, if one was planned ahead."""
        if self.token_ids[-1] < 0:
            self.token_ids[-1] = token_id
            self.num_tentative = 0
        else:
            self.token_ids.append(token_id)

    def extend_tentatively(self, token_ids: list[int]) -> None:
        self.token_ids += token_ids
        self.num_tentative += len(token_ids)

    def keep_tentative(self, count: int) -> None:
        """Make the first `count` tentative tokens final, and roll back the others."""
        length = len(self.token_ids) - self.num_tentative + count
        del self.token_ids[length:]
        self.num_tentative = 0
        self.num_computed = min(self.num_computed, length)
        if self.states:  # a recurrence cannot be undone, so it goes back to where it was saved
            self.num_computed = max(at for at in self.states if at <= self.num_computed)
        self.score_from = min(self.score_from, length)
