"""Repetition, presence and frequency penalties and logit bias, for a whole batch at once.

All four touch only the tokens that a sequence has seen, so they cost nothing per vocabulary entry.
"""

from array import array
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from shoal.engine.sampling.ops import to_device


class Penalties:
    """A factor and an offset for each token that one sequence penalizes."""

    def __init__(
        self,
        prompt_ids: Iterable[int],
        repetition: float = 1.0,
        presence: float = 0.0,
        frequency: float = 0.0,
        bias: Mapping[int, float] | None = None,
    ) -> None:
        self.token_ids, self.factors, self.offsets = array("q"), array("f"), array("f")
        self._repetition, self._presence, self._frequency = repetition, presence, frequency
        self._slots: dict[int, int] = {}
        self._generated: set[int] = set()
        if repetition != 1:
            for token_id in set(prompt_ids):
                self.factors[self._slot(token_id)] = repetition
        for token_id, offset in (bias or {}).items():
            self.offsets[self._slot(token_id)] = offset

    def observe(self, token_id: int) -> None:
        """Count a generated token. Presence and frequency, as OpenAI has them, skip the prompt."""
        slot = self._slot(token_id)
        self.factors[slot] = self._repetition
        self.offsets[slot] -= self._frequency + self._presence * (token_id not in self._generated)
        self._generated.add(token_id)

    def _slot(self, token_id: int) -> int:
        slot = self._slots.setdefault(token_id, len(self._slots))
        if slot == len(self.token_ids):
            self.token_ids.append(token_id)
            self.factors.append(1.0)
            self.offsets.append(0.0)
        return slot


def apply_penalties(scores: Tensor, rows: Sequence[tuple[int, Penalties]]) -> None:
    """Change the given rows of contiguous scores in place."""
    width, device = scores.shape[1], scores.device
    places = np.concatenate([np.array(p.token_ids, np.int64) + row * width for row, p in rows])
    index = to_device(places, torch.int64, device)
    factors = to_device(np.concatenate([p.factors for _, p in rows]), torch.float32, device)
    offsets = to_device(np.concatenate([p.offsets for _, p in rows]), torch.float32, device)
    flat = scores.view(-1)
    values = flat[index]
    flat[index] = torch.where(values < 0, values * factors, values / factors) + offsets
