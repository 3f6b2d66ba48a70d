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

    def plan(self) -> StepPlan:
        token_ids: list[int] = []
        positions: list[int] = []
        scored_rows: list[int] = []
        query_starts = [0]
        filled = 0
        for chunk in self.chunks:
            start, end = chunk.start, chunk.end
            if end - start == chunk.num_scored == 1:  # a decode needs no slices or ranges
                token_ids.append(chunk.sequence.token_ids[start])
                positions.append(start)
                scored_rows.append(filled)
                filled += 1
            else:
                token_ids += chunk.sequence.token_ids[start:end]
                positions += range(start, end)
                filled += end - start
                scored_rows += range(filled - chunk.num_scored, filled)
            query_starts.append(filled)
        sequences = [chunk.sequence for chunk in self.chunks]
        num_groups = len(sequences[0].tables)
        tables = [sequence.tables[group] for group in range(num_groups) for sequence in sequences]
        tables += [use.table for use in self.states]
        table_starts = _ints([0, *accumulate(map(len, tables))][:-1]).reshape(-1, len(sequences))
        having = self.chunks if sequences[0].attached_len else []
        encoded = [chunk.sequence.inputs.attached_ids if chunk.encode else [] for chunk in having]
        return StepPlan(
            token_ids=_ints(token_ids),
            positions=_ints(positions),
            query_starts=_ints(query_starts),
            context_lens=_ints([chunk.end for chunk in self.chunks]),
            block_ids=np.frombuffer(bytearray().join(tables), np.int32),
            table_starts=table_starts,
            copies=_ints([block for pair in self.copies for block in pair]).reshape(-1, 2),
            scored_rows=_ints(scored_rows),
            attached_lens=_ints([chunk.sequence.attached_len for chunk in having]),
            attached_starts=_ints([0, *accumulate(map(len, encoded))] if encoded else []),
            attached_ids=_ints([token for attached in encoded for token in attached]),
            state_slots=self._state_slots(query_starts, table_starts[-1]),
        )

    def _state_slots(self, query_starts: list[int], table_starts: Ints) -> Ints:
        slots = [-1] * query_starts[-1] if self.states else []
        for use, first, table in zip(self.states, query_starts, table_starts, strict=False):
            for num_tokens, offset in use.writes:
                slots[first + num_tokens - 1] = table + offset
        return _ints(slots)


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)
