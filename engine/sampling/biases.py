"""Biases and bans on tokens and phrases. A step costs a few tensor operations, however many.

transformers' own loop over the phrases in Python, so one long list would slow every stream.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import EncoderNoRepeatNGramLogitsProcessor

from shoal.engine.sampling.edits import BitMask, Edits, TokenIds, id_array
from shoal.engine.sampling.history import History
from shoal.engine.sampling.rules import Rule


class PhraseBias:
    """Adds a bias to a phrase's last token wherever the tokens before it have just been written."""

    def __init__(
        self,
        biases: Iterable[tuple[Sequence[int], float]],
        device: torch.device,
        stands_for: type | None = None,
    ) -> None:
        self.stands_for = stands_for
        pairs = sorted(biases, key=lambda pair: len(pair[0]) > 1)  # transformers' order of adding

        def integers(values: Iterable[int]) -> Tensor:
            return torch.tensor(list(values), dtype=torch.int64, device=device)

        self._values = torch.tensor([bias for _, bias in pairs], dtype=torch.float32, device=device)
        self._last = integers(phrase[-1] for phrase, _ in pairs)
        self._lengths = integers(len(phrase) - 1 for phrase, _ in pairs)
        # For each token before a last one: its id, its place from the end, and its phrase.
        self._before = integers(token for phrase, _ in pairs for token in phrase[:-1])
        self._places = integers(place for phrase, _ in pairs for place in range(1 - len(phrase), 0))
        self._owners = integers(i for i, (phrase, _) in enumerate(pairs) for _ in phrase[1:])

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        values, length = self._values.expand(len(scores), -1), input_ids.shape[1]
        if len(self._before):
            written = input_ids.index_select(1, (self._places + length).clamp(min=0))
            misses = torch.zeros_like(values).index_add_(
                1, self._owners, (written != self._before).float()
            )
            values = torch.where((misses == 0) & (self._lengths <= length), values, 0.0)
        return scores + torch.zeros_like(scores).index_add_(1, self._last, values)


class TokenBias(Rule):
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._token_ids = np.fromiter(biases, np.int64)
        self._biases = np.fromiter(biases.values(), np.float32)

    def edit(self, history: History, row: int, edits: Edits) -> None:
        edits.add(row, self._token_ids, self._biases)


@dataclass(eq=False, slots=True)
class OnlyTokens(Rule):
    """Bans every other token while the length of `input_ids` is in a range."""

    mask: BitMask
    lengths: range

    def edit(self, history: History, row: int, edits: Edits) -> None:
        if len(history) in self.lengths:
            edits.keep(row, self.mask)


@dataclass(eq=False, slots=True)
class Ban(Rule):
    """Bans tokens while the length of `input_ids` is in a range."""

    token_ids: TokenIds
    lengths: range
    stands_for: type

    def edit(self, history: History, row: int, edits: Edits) -> None:
        if len(history.token_ids) + len(history.guesses) in self.lengths:
            edits.ban(row, self.token_ids)


@dataclass(eq=False, slots=True)
class Force(Rule):
    """Allows only these tokens at one length of `input_ids`, whatever has banned them."""

    token_ids: TokenIds
    length: int
    stands_for: type

    def edit(self, history: History, row: int, edits: Edits) -> None:
        if len(history) == self.length:
            edits.force(row, self.token_ids)


class BanCopying(Rule):
    """Bans what would complete one of the input's n-grams."""

    stands_for = EncoderNoRepeatNGramLogitsProcessor

    def __init__(self, size: int, inputs: list[list[int]]) -> None:
        self._stock = EncoderNoRepeatNGramLogitsProcessor(size, torch.tensor(inputs))  # type: ignore[arg-type]

    def edit(self, history: History, row: int, edits: Edits) -> None:
        start = tuple(history.last(self._stock.ngram_size - 1))
        if endings := self._stock.generated_ngrams[0].get(start):
            edits.ban(row, id_array(endings, edits.vocab_size))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        banned: Tensor = self._stock(input_ids, scores)
        return banned
