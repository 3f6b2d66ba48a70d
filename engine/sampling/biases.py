"""Biases and bans on tokens and phrases. A step costs a few tensor operations, however many.

transformers' own loop over the phrases in Python, so one long list would slow every stream.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.engine.sampling.ops import BANNED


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


class OnlyTokens:
    """Bans every other token."""

    def __init__(self, token_ids: list[int], device: torch.device) -> None:
        self._token_ids = torch.tensor(token_ids, dtype=torch.int64, device=device)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        allowed = scores.index_select(1, self._token_ids)
        return torch.full_like(scores, BANNED).index_copy_(1, self._token_ids, allowed)


@dataclass(eq=False)
class Ban:
    """Bans tokens while the length of `input_ids` is in a range."""

    token_ids: Tensor
    lengths: range
    stands_for: type

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] not in self.lengths:
            return scores
        return scores.index_fill(1, self.token_ids, BANNED)
