"""Ends a reply's reasoning once it has used its budget, by making the model write the closer."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.engine.chat.reading.tokens import TokenReader
from shoal.engine.sampling.ops import BANNED

_MAX_CHARACTER_TOKENS = 3  # that may pass the budget, to finish a character


class _Row(NamedTuple):
    reading: TokenReader
    num_forced: int = 0  # of the closer's tokens


@dataclass(slots=True)
class ThinkingBudget:
    """A logits processor. Like a grammar's, it finds each row's state from `input_ids` alone."""

    start: TokenReader
    budget: int
    closer_ids: list[int]
    prompt_len: int
    _rows: dict[tuple[int, ...], _Row] = field(default_factory=dict)  # those last seen

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        rows = [tuple(row) for row in input_ids[:, self.prompt_len :].tolist()]
        self._rows = {row: self._state(row) for row in set(rows)}
        for index, row in enumerate(rows):
            if (token_id := self._forced(self._rows[row])) is not None:
                only = torch.full_like(scores[index : index + 1], BANNED)
                only[:, token_id] = 0.0
                scores = torch.cat([scores[:index], only, scores[index + 1 :]])
        return scores

    def _state(self, row: tuple[int, ...]) -> _Row:
        known = len(row) - 1 if row and row[:-1] in self._rows else 0
        state = self._rows[row[:-1]] if known else _Row(self.start)
        state = state._replace(reading=state.reading.fork())
        for token_id in row[known:]:
            was_forced = self._forced(state) == token_id
            state.reading.push(token_id)
            goes_on = was_forced and state.reading.reader.is_thinking
            state = state._replace(num_forced=state.num_forced + 1 if goes_on else 0)
        return state

    def _forced(self, state: _Row) -> int | None:
        reading = state.reading
        excess = reading.num_thought + reading.num_unsure - self.budget
        if not reading.reader.is_thinking or excess < 0:
            return None
        if not state.num_forced and reading.is_in_character and excess < _MAX_CHARACTER_TOKENS:
            return None
        return self.closer_ids[state.num_forced % len(self.closer_ids)]
