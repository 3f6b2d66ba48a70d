"""Finds where the last few tokens of a text came before, in a time that its length cannot raise."""

from array import array
from collections.abc import Sequence

import numpy as np

NGRAM_SIZES = (1, 2, 4, 8)
LONGEST_NGRAM = NGRAM_SIZES[-1]

_FACTOR, _MASK = 0x9E3779B1, 2**32 - 1
_SLOTS_PER_TOKEN = 8
_MOST_SLOT_BITS = 20  # 4 MiB


def ending_hashes(token_ids: Sequence[int], end: int) -> list[int]:
    """Of the n-grams that end just before `end`, shortest first."""
    hashes, value = [], 0
    for size in range(1, min(LONGEST_NGRAM, end) + 1):
        value = (value + token_ids[end - size] + 1) * _FACTOR & _MASK
        if size in NGRAM_SIZES:
            hashes.append(value)
    return hashes


class NgramTable:
    """Where each n-gram last ended. It has a fixed size, and a newer n-gram may take the slot of an
    older one, so whoever reads a position compares the tokens there."""

    def __init__(self, num_tokens: int) -> None:
        bits = min((_SLOTS_PER_TOKEN * num_tokens).bit_length(), _MOST_SLOT_BITS)
        self._shift = 32 - bits
        self._ends = array("i", [0]) * 2**bits

    def find(self, hashes: list[int]) -> list[int]:
        """0 stands for none."""
        return [self._ends[value >> self._shift] for value in hashes]

    def add(self, hashes: list[int], end: int) -> None:
        for value in hashes:
            self._ends[value >> self._shift] = end

    def add_all(self, token_ids: Sequence[int], start: int, stop: int) -> None:
        """Add the n-grams that lie within these positions."""
        tokens = np.array(token_ids[start:stop], np.uint32)
        slots, values = np.frombuffer(self._ends, np.int32), np.zeros_like(tokens)
        for size in range(1, min(LONGEST_NGRAM, len(tokens)) + 1):
            values = (values[size > 1 :] + tokens[: len(tokens) - size + 1] + 1) * _FACTOR
            if size in NGRAM_SIZES:
                ends = np.arange(start + size, stop + 1, dtype=np.int32)
                np.maximum.at(slots, values >> self._shift, ends)
