"""The tokens that a choice's processors see: transformers' `input_ids`, kept on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.engine.sampling.ops import to_device


class History:
    """`token_ids` only grows. `guesses` follow it, and may yet prove wrong."""

    __slots__ = ("_final", "_tensor", "guesses", "token_ids")

    def __init__(self, token_ids: list[int]) -> None:
        self.token_ids = token_ids
        self.guesses: Sequence[int] = ()
        self._final: History | None = None
        self._tensor: Tensor | None = None

    def __len__(self) -> int:
        return len(self.token_ids) + len(self.guesses)

    def followed_by(self, guesses: Sequence[int]) -> "History":
        """Valid until this one grows."""
        ahead = History(self.token_ids)
        ahead.guesses, ahead._final = guesses, self
        return ahead

    def last(self, count: int) -> list[int]:
        return [*self.token_ids[-count:], *self.guesses][-count:] if count else []

    def tensor(self, device: torch.device) -> Tensor:
        """It is only made for requests whose processors read it on the device."""
        if self._final is not None:
            guessed = to_device([self.guesses], torch.int64, device)
            return torch.cat([self._final.tensor(device), guessed], dim=1)
        known = 0 if self._tensor is None else self._tensor.shape[1]
        if self._tensor is None or known < len(self.token_ids):
            new = to_device([self.token_ids[known:]], torch.int64, device)
            self._tensor = new if self._tensor is None else torch.cat([self._tensor, new], dim=1)
        return self._tensor
