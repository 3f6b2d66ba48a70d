"""Ends a reply's reasoning once it has used its budget, by making the model write the closer."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shoal.engine.chat.reading.tokens import TokenReader
from shoal.engine.sampling.ops import BANNED
from shoal.engine.text.detokenizer import TokenDecoder

_MAX_CHARACTER_TOKENS = 3  # that may pass the budget, to finish a character


def closing_tokens(closer: str, decoder: TokenDecoder) -> dict[str, int]:
    """The token that comes next, by how much of the closer is written, without its whitespace."""
    tokenizer, letters = decoder.tokenizer, "".join(closer.split())
    ids = tokenizer.encode(closer.strip(), add_special_tokens=False)
    # The model may have begun the closer with tokens of its own choice.
    singles: Any = tokenizer.convert_tokens_to_ids(list(letters))
    following = {
        letters[:count]: token_id
        for count, token_id in enumerate(singles)
        if token_id not in (None, tokenizer.unk_token_id)
    }
    return following | {"".join(decoder.decode(ids[:n]).split()): ids[n] for n in range(len(ids))}


@dataclass(slots=True)
class ThinkingBudget:
    """A logits processor. Like a grammar's, it finds each row's state from `input_ids` alone."""

    start: TokenReader
    budget: int
    closing_tokens: dict[str, int]
    prompt_len: int
    _rows: dict[tuple[int, ...], TokenReader] = field(default_factory=dict)  # those last seen

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        rows = [tuple(row) for row in input_ids[:, self.prompt_len :].tolist()]
        self._rows = {row: self._reading(row) for row in set(rows)}
        for index, row in enumerate(rows):
            if (token_id := self._forced(self._rows[row])) is not None:
                only = torch.full_like(scores[index : index + 1], BANNED)
                only[:, token_id] = 0.0
                scores = torch.cat([scores[:index], only, scores[index + 1 :]])
        return scores

    def _reading(self, row: tuple[int, ...]) -> TokenReader:
        known = len(row) - 1 if row and row[:-1] in self._rows else 0
        reading = (self._rows[row[:-1]] if known else self.start).fork()
        for token_id in row[known:]:
            reading.push(token_id)
        return reading

    def _forced(self, reading: TokenReader) -> int | None:
        excess = reading.num_thought + reading.num_unsure - self.budget
        if not reading.reader.is_thinking or excess < 0:
            return None
        if reading.is_in_character and excess < _MAX_CHARACTER_TOKENS:
            return None
        return self.closing_tokens.get(reading.reader.held, self.closing_tokens[""])
