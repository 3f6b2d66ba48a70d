"""Runs the draft head between two steps, on the hidden states that the first left on the ranks.

The head's KV at position p needs token p + 1, so it is written only then. That is still before
anything else touches the pool, so the step's block tables hold even for sequences that have ended.
"""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.engine.cache.block_pool import BlockPool
from shoal.engine.plan import StepPlan, ints
from shoal.engine.runner import HeadRunner, HeadShape
from shoal.engine.sampling.ops import Filter
from shoal.engine.sampling.sampler import choose_tokens
from shoal.engine.scheduling.sequence import Sequence
from shoal.engine.scheduling.step import Chunk

_NONE = np.zeros(0, np.int32)


class HeadProposal(NamedTuple):
    sequence: Sequence
    uniforms: list[float | None]  # the model's own, for each token to draft
    filter: Filter | None


class _Start(NamedTuple):
    """Where one draft goes on from."""

    number: int  # of its proposal
    row: int  # in the last step
    position: int
    table: list[int]
    num_guesses: int


class HeadPasses:
    def __init__(self, runner: HeadRunner, shape: HeadShape, pool: BlockPool) -> None:
        self.num_undrafted_steps = 0
        self._runner, self._shape, self._pool = runner, shape, pool
        self._block_size = runner.capacity.block_size
        self._plan: StepPlan | None = None  # the last step's, until its KV is stored
        self._chunks: list[Chunk] = []
        self._places: dict[Sequence, int] = {}  # in `_chunks`

    def before_step(self, chunks: list[Chunk], plan: StepPlan, last_sampled: Tensor | None) -> None:
        self._store([], last_sampled)
        self._plan, self._chunks = plan, chunks
        self._places = {chunk.sequence: index for index, chunk in enumerate(chunks)}
        self.num_undrafted_steps += 1

    def has_states_of(self, sequence: Sequence) -> bool:
        return sequence in self._places

    def propose(self, proposals: list[HeadProposal]) -> list[list[int]]:
        """Draft for all of them together, and wait for the device once, at the end."""
        drafts: list[list[int]] = [[] for _ in proposals]
        borrowed: list[int] = []
        found = (self._start(number, each, borrowed) for number, each in enumerate(proposals))
        # The longest come first, so that each pass takes the leading rows of the one before.
        starts = sorted(filter(None, found), key=lambda start: -start.num_guesses)
        if starts := starts[: self._shape.max_drafting]:
            self._store([start.row for start in starts], None)
            guesses = iter(torch.cat(self._draft(starts, proposals)).tolist())
            for depth in range(starts[0].num_guesses):
                for start in starts:
                    if depth < start.num_guesses:
                        drafts[start.number].append(next(guesses))
            self.num_undrafted_steps = 0
        self._pool.release(borrowed)
        return drafts

    def _start(self, number: int, proposal: HeadProposal, borrowed: list[int]) -> _Start | None:
        """A draft's own KV is needed only until it is made, so it goes on into borrowed blocks."""
        sequence, size, plan = proposal.sequence, self._block_size, self._plan
        index, position = self._places.get(sequence), len(sequence.token_ids) - 2
        if plan is None or index is None or sequence.num_tentative:
            return None
        if not (chunk := self._chunks[index]).start <= position < chunk.end:
            return None
        first = plan.table_starts[self._shape.group, index]
        table = plan.block_ids[first : first + -(-chunk.end // size)].tolist()
        while len(table) * size < position + len(proposal.uniforms) and self._pool.num_free:
            borrowed.append(self._pool.take())
            table.append(borrowed[-1])
        count = min(len(proposal.uniforms), len(table) * size - position)
        row = int(plan.query_starts[index]) + position - chunk.start
        return _Start(number, row, position, table, count)

    def _store(self, draft_rows: list[int], last_sampled: Tensor | None) -> None:
        if (plan := self._plan) is None:
            return
        following: list[int] = []
        lowest = 0 if last_sampled is None else -len(last_sampled)
        for chunk in self._chunks:
            known = chunk.sequence.token_ids[chunk.start + 1 : chunk.end + 1]
            if known and known[-1] < lowest:  # the stand-in of a request that has been cancelled
                known.pop()
            # After a rejected draft or a sequence's end any token will do, but the slot is written.
            following += known + [0] * (chunk.end - chunk.start - len(known))
        group = self._shape.group
        own = replace(
            plan.without_images(),  # a head reads no features, and rotates by plain positions
            token_ids=ints(following),
            table_starts=plan.table_starts[group : group + 1],
            copies=_NONE.reshape(0, 2),
            scored_rows=ints(draft_rows),
        )
        self._plan, self._chunks, self._places = None, [], {}
        self._runner.store_for_head(own, last_sampled)

    def _draft(self, starts: list[_Start], proposals: list[HeadProposal]) -> list[Tensor]:
        """Each depth's tokens, which stay on the device as the next one's input."""
        ops, own = self._runner.sampling_ops, [proposals[start.number] for start in starts]
        block_ids = ints([block for start in starts for block in start.table])
        table_starts = ints([0, *accumulate(len(start.table) for start in starts)])
        positions = ints([start.position for start in starts])
        last_ids = ints([each.sequence.token_ids[-1] for each in own])
        drawn: list[Tensor] = []
        for depth in range(starts[0].num_guesses):
            count = sum(depth < start.num_guesses for start in starts)
            rows = np.arange(count + 1, dtype=np.int32)
            plan = StepPlan(
                token_ids=-1 - rows[:count] if depth else last_ids,
                positions=positions[:count] + depth,
                query_starts=rows,
                context_lens=positions[:count] + depth + 1,
                block_ids=block_ids,
                table_starts=table_starts[None, :count],
                copies=_NONE.reshape(0, 2),
                scored_rows=rows[:count],
                attached_lens=_NONE,
                attached_starts=_NONE,
                attached_ids=_NONE,
            )
            scores = self._runner.draft_with_head(plan, drawn[-1] if depth else None)
            if any(each.filter for each in own[:count]):
                ops.warp(scores, [each.filter or Filter() for each in own[:count]])
            drawn.append(choose_tokens(scores, [each.uniforms[depth] for each in own[:count]], ops))
        return drawn
