"""Repetition, presence and frequency penalties, for a whole batch at once.

All three touch only the tokens that a sequence has seen, so they cost nothing per vocabulary entry.
"""

import copy
from array import array
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from shoal.engine.sampling.edits import places_of
from shoal.engine.sampling.ops import to_device


class Penalties:
    """A factor and an offset for each token that one sequence penalizes."""

    def __init__(
        self,
        prompt_ids: Iterable[int],
        repetition: float = 1.0,
        presence: float = 0.0,
        frequency: float = 0.0,
    ) -> None:
        self._repetition, self._presence, self._frequency = repetition, presence, frequency
        self.token_ids = array("q", set(prompt_ids) if repetition != 1 else ())
        self.factors = array("f", [repetition]) * len(self.token_ids)
        self.offsets = array("f", [0.0]) * len(self.token_ids)
        self._prompt_slots = {token_id: slot for slot, token_id in enumerate(self.token_ids)}
        self._generated_slots: dict[int, int] = {}

    def fork(self) -> "Penalties":
        """For another sequence of the same prompt, whose table it shares."""
        twin = copy.copy(self)
        twin.token_ids, twin.factors = self.token_ids[:], self.factors[:]
        twin.offsets, twin._generated_slots = self.offsets[:], dict(self._generated_slots)
        return twin

    def observe(self, token_id: int) -> None:
        """Count a generated token. Presence and frequency, as OpenAI has them, skip the prompt."""
        is_new = token_id not in self._generated_slots
        if is_new:
            self._generated_slots[token_id] = self._prompt_slots.get(token_id, len(self.token_ids))
        slot = self._generated_slots[token_id]
        if slot == len(self.token_ids):
            self.token_ids.append(token_id)
            self.factors.append(self._repetition)
            self.offsets.append(0.0)
        self.offsets[slot] -= self._frequency + self._presence * is_new


def apply_penalties(scores: Tensor, rows: Sequence[tuple[int, Penalties]]) -> None:
    """Change the given rows of contiguous scores in place."""
    index, device = places_of({row: p.token_ids for row, p in rows}, scores), scores.device
    joined = bytearray().join([*(p.factors for _, p in rows), *(p.offsets for _, p in rows)])
    factors, offsets = to_device(np.frombuffer(joined, np.float32), torch.float32, device).view(
        2, -1
    )
    flat = scores.view(-1)
    values = flat[index]
    flat[index] = torch.where(values < 0, values * factors, values / factors) + offsets
