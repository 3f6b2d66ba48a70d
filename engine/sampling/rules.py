"""Logits processors that read the tokens on the host, so that the device is never waited for."""

import copy
from collections.abc import Sequence
from typing import Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from shoal.engine.errors import InvalidRequest
from shoal.engine.sampling.edits import Edits, id_array
from shoal.engine.sampling.history import History
from shoal.engine.sampling.ops import SamplingOps


class HostProcessor:
    """Beams and batches in lock step call it as transformers would, and a choice by `on_host`."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def on_host(self, history: History, scores: Tensor) -> Tensor:
        raise NotImplementedError


class Rule(HostProcessor):
    """It does not read the scores either, so the sampler can apply all requests' rules at once."""

    def edit(self, history: History, row: int, edits: Edits) -> None:
        """Raises `InvalidRequest` if nothing can follow these tokens."""
        raise NotImplementedError

    def for_rows(self, rows: list[list[int]]) -> Sequence["Rule"]:
        """The rule of each row of a batch, whose rows may change places between steps."""
        return [self] * len(rows)

    def on_host(self, history: History, scores: Tensor) -> Tensor:
        edits = Edits(scores.shape[1])
        self.edit(history, 0, edits)
        return _edited(scores, edits)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        rows, edits, errors = input_ids.tolist(), Edits(scores.shape[1]), []
        for row, rule in enumerate(self.for_rows(rows)):
            try:
                rule.edit(History(rows[row]), row, edits)
            except InvalidRequest as error:
                errors.append(error.with_traceback(None))  # or a cycle would hold `scores`
                edits.force(row, id_array((), 0))
        if len(errors) == len(rows):
            raise errors[0]
        return _edited(scores, edits)


def _edited(scores: Tensor, edits: Edits) -> Tensor:
    result = scores.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    edits.apply(result, SamplingOps())
    return result


class Reading(Protocol):
    def fork(self) -> Self: ...

    def push(self, token_id: int) -> object: ...


R = TypeVar("R", bound=Reading)


class ReadingRule(Rule, Generic[R]):
    """A rule that reads each generated token once, and guesses on a fork of its reading."""

    def __init__(self, start: R, prompt_len: int) -> None:
        self._reading = self._ahead = start.fork()
        self._prompt_len = self._length = prompt_len
        self._guessed: tuple[int, Sequence[int]] | None = None  # what `_ahead` has read
        self._rows: dict[tuple[int, ...], Self] = {}  # of the batch last seen

    def after(self, history: History) -> R:
        reading, length, guesses = self._reading, len(history.token_ids), history.guesses
        for token_id in history.token_ids[self._length :]:
            reading.push(token_id)
        self._length = length
        if not guesses:
            return reading
        goes_on = self._guessed == (length, guesses[:-1])
        if not goes_on:
            self._ahead = reading.fork()
        for token_id in guesses[-1:] if goes_on else guesses:
            self._ahead.push(token_id)
        self._guessed = length, guesses
        return self._ahead

    def for_rows(self, rows: list[list[int]]) -> list[Self]:
        keys, last = [tuple(row[self._prompt_len :]) for row in rows], self._rows
        self._rows = {key: last.get(key) or last.get(key[:-1], self)._fork() for key in set(keys)}
        return [self._rows[key] for key in keys]

    def _fork(self) -> Self:
        twin = copy.copy(self)
        twin._reading, twin._rows = self._reading.fork(), {}
        return twin
