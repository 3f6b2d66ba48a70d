"""One scheduled step, and its translation into the plan that the ranks run."""

from array import array
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import msgspec
import numpy as np

from shoal.engine.plan import Ints, StepPlan
from shoal.engine.scheduling.sequence import Sequence


class Chunk(msgspec.Struct, gc=False):  # one per sequence and step, so it has to be cheap
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    num_scored: int  # its last positions
    encode: bool


class StateUse(NamedTuple):
    """The recurrent states that one chunk reads and writes."""

    table: "array[int]"  # the blocks of each in turn, starting with the one that is read
    writes: list[tuple[int, int]]  # after so many of the chunk's tokens, and where in the table


@dataclass(frozen=True, slots=True)
class ScheduledStep:
    chunks: list[Chunk]
    copies: list[tuple[int, int]]
    states: list[StateUse] = field(default_factory=list)  # for each chunk, if the model has any
    image_arrays: dict[str, Ints] = field(default_factory=dict)  # more fields of the plan

    def plan(self) -> StepPlan:
        token_ids, positions, query_starts, scored_rows = self._tokens()
        sequences = [chunk.sequence for chunk in self.chunks]
        num_groups = len(sequences[0].tables)
        tables = [sequence.tables[group] for group in range(num_groups) for sequence in sequences]
        tables += [use.table for use in self.states]
        table_starts = _ints([0, *accumulate(map(len, tables))][:-1]).reshape(-1, len(sequences))
        having = self.chunks if sequences[0].attached_len else []
        encoded = [chunk.sequence.inputs.attached_ids if chunk.encode else [] for chunk in having]
        return StepPlan(
            token_ids=_ints(token_ids),
            positions=positions,
            query_starts=query_starts,
            context_lens=positions[query_starts[1:] - 1] + 1,
            block_ids=np.frombuffer(bytearray().join(tables), np.int32),
            table_starts=table_starts,
            copies=_ints([block for pair in self.copies for block in pair]).reshape(-1, 2),
            scored_rows=scored_rows,
            attached_lens=_ints([chunk.sequence.attached_len for chunk in having]),
            attached_starts=_ints([0, *accumulate(map(len, encoded))] if encoded else []),
            attached_ids=_ints([token for attached in encoded for token in attached]),
            state_slots=self._state_slots(query_starts, table_starts[-1]),
            **self.image_arrays,
        )

    def _tokens(self) -> tuple[list[int], Ints, Ints, Ints]:
        """Their ids and positions, where each chunk's start, and which are scored."""
        chunks = self.chunks
        token_ids = [
            c.sequence.token_ids[c.start] for c in chunks if c.end - c.start == c.num_scored == 1
        ]
        if len(token_ids) == len(chunks):  # only decodes, which need no slices or ranges
            rows = np.arange(len(chunks) + 1, dtype=np.int32)
            return token_ids, _ints([chunk.start for chunk in chunks]), rows, rows[:-1]
        token_ids, query_starts = [], [0]
        positions: list[int] = []
        scored_rows: list[int] = []
        for chunk in chunks:
            token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            scored_rows += range(len(positions) - chunk.num_scored, len(positions))
            query_starts.append(len(positions))
        return token_ids, _ints(positions), _ints(query_starts), _ints(scored_rows)

    def _state_slots(self, query_starts: Ints, table_starts: Ints) -> Ints:
        slots = [-1] * int(query_starts[-1]) if self.states else []
        for use, first, table in zip(self.states, query_starts, table_starts, strict=False):
            for num_tokens, offset in use.writes:
                slots[first + num_tokens - 1] = table + offset
        return _ints(slots)


def _ints(values: list[int]) -> Ints:
    """Quicker than `ints`, for a flat list."""
    return np.fromiter(values, np.int32, len(values))
