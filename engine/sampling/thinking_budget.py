"""Ends a reply's reasoning once it has used its budget, by making the model write the closer."""

from typing import Any

from shoal.engine.chat.reading.tokens import TokenReader
from shoal.engine.sampling.edits import Edits, id_array
from shoal.engine.sampling.history import History
from shoal.engine.sampling.rules import ReadingRule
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


class ThinkingBudget(ReadingRule[TokenReader]):
    def __init__(
        self, start: TokenReader, budget: int, closing_tokens: dict[str, int], prompt_len: int
    ) -> None:
        super().__init__(start, prompt_len)
        self._budget, self._closing_tokens = budget, closing_tokens

    def edit(self, history: History, row: int, edits: Edits) -> None:
        if (token_id := self._forced(self.after(history))) is not None:
            edits.force(row, id_array([token_id], edits.vocab_size))

    def _forced(self, reading: TokenReader) -> int | None:
        excess = reading.num_thought + reading.num_unsure - self._budget
        if not reading.reader.is_thinking or excess < 0:
            return None
        if reading.is_in_character and excess < _MAX_CHARACTER_TOKENS:
            return None
        return self._closing_tokens.get(reading.reader.held, self._closing_tokens[""])
