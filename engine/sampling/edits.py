"""Biases and bans that the host gathers for a whole batch, and the device applies at once."""

from array import array
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.engine.sampling.ops import BANNED, SamplingOps, to_device

TokenIds = NDArray[np.int64]
BitMask = bytes | memoryview  # token t is allowed if bit t % 8 of byte t // 8 is set


def id_array(token_ids: Iterable[int], vocab_size: int) -> TokenIds:
    """An id that the model lacks is left out, since in a batch it would reach the next row."""
    return np.array([each for each in token_ids if 0 <= each < vocab_size], np.int64)


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 32) * 4


def bit_mask(token_ids: TokenIds, vocab_size: int, *, allowed: bool = True) -> bytes:
    """Of these tokens alone, or with `allowed` false, of all the others."""
    bits = np.full(8 * mask_bytes(vocab_size), not allowed)
    bits[token_ids] = allowed
    return np.packbits(bits, bitorder="little").tobytes()


class Edits:
    """Rows are given in ascending order. A row's biases come before its other edits.

    Token ids come from `id_array`, unless they have been checked against the vocabulary.
    """

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._biased: dict[int, TokenIds] = {}
        self._biases: list[NDArray[np.float32]] = []
        self._banned: dict[int, TokenIds] = {}
        self._forced: dict[int, TokenIds] = {}
        self._masks: dict[int, BitMask] = {}

    def add(self, row: int, token_ids: TokenIds, biases: NDArray[np.float32]) -> None:
        """Once for a row, and with no token twice."""
        self._biased[row] = token_ids
        self._biases.append(biases)

    def ban(self, row: int, token_ids: TokenIds) -> None:
        if row in self._forced:
            self.keep(row, bit_mask(token_ids, self.vocab_size, allowed=False))
        elif row in self._banned:
            self._banned[row] = np.concatenate([self._banned[row], token_ids])
        else:
            self._banned[row] = token_ids

    def force(self, row: int, token_ids: TokenIds) -> None:
        """Give these a score of 0, whatever has banned them so far, and ban all the others."""
        self._forced[row], self._masks[row] = token_ids, bit_mask(token_ids, self.vocab_size)

    def keep(self, row: int, mask: BitMask) -> None:
        """Ban what the mask does not allow. It has `mask_bytes` bytes."""
        if (earlier := self._masks.get(row)) is not None:
            mask = (np.frombuffer(earlier, np.uint8) & np.frombuffer(mask, np.uint8)).tobytes()
        self._masks[row] = mask

    def apply(self, scores: Tensor, ops: SamplingOps) -> None:
        """Change contiguous float32 scores in place."""
        flat, device = scores.view(-1), scores.device
        if self._biased:
            biases = to_device(np.concatenate(self._biases), torch.float32, device)
            flat[places_of(self._biased, scores)] += biases
        if self._banned:
            flat.index_fill_(0, places_of(self._banned, scores), BANNED)
        if self._forced:
            flat.index_fill_(0, places_of(self._forced, scores), 0.0)
        if masks := self._masks:
            joined = np.frombuffer(bytearray().join(masks.values()), np.uint8)
            ops.keep_allowed(scores, list(masks), joined.reshape(len(masks), -1))


def places_of(tokens: Mapping[int, "TokenIds | array[int]"], scores: Tensor) -> Tensor:
    """Where each row's tokens are among the flattened scores, on their device."""
    rows = np.fromiter(tokens, np.int64, len(tokens))
    starts = (rows * scores.shape[1]).repeat(np.fromiter(map(len, tokens.values()), np.int64))
    joined = np.frombuffer(b"".join(tokens.values()), np.int64)  # type: ignore[arg-type]
    return to_device(starts + joined, torch.int64, scores.device)
