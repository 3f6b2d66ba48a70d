"""Structured output at each step: bans the tokens that a grammar does not allow next."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from shoal.engine.errors import InvalidRequest
from shoal.engine.sampling.json_escapes import JsonMatcher
from shoal.engine.sampling.ops import BANNED, to_device

Matcher = LLMatcher | JsonMatcher
Row = tuple[int, ...]  # the tokens that a sequence has generated

_SLOW_S = 0.02  # for one row's mask
# What each byte of llguidance's bit mask adds to eight scores.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_OFFSETS = np.where(_BITS, 0.0, BANNED).astype(np.float32)


@dataclass(eq=False)
class Grammar:
    """One request's, at the start of a document. Its choices share it."""

    start: Matcher
    end_ids: frozenset[int]  # the request's, which need not be the tokenizer's
    own_end_ids: list[int]
    thread: Executor
    is_slow: bool  # then masks are made on `thread`, while the step loop serves others
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _ends: np.ndarray = field(init=False)
    first_offsets: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self._ends = np.fromiter(self.end_ids, np.int64)
        self.first_offsets = self.offsets(self.start)

    def copy_of_start(self) -> Matcher:
        with self._lock:  # both threads may reach it
            return self.start.deep_copy()

    def offsets(self, matcher: Matcher, *, ended: bool = False) -> np.ndarray:
        if ended or matcher.is_error():
            offsets = np.full_like(self.first_offsets, BANNED)
        else:
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            offsets = _OFFSETS.take(mask, axis=0).reshape(-1)
            offsets[self.own_end_ids] = BANNED
        complete = not matcher.is_error() and (ended or matcher.is_accepting())
        offsets[self._ends] = 0.0 if complete else BANNED
        return offsets


class GrammarMask:
    """A logits processor. It finds each row's state from `input_ids` alone, so that it survives
    beams changing places, speculation and resuming."""

    def __init__(self, grammar: Grammar, prompt_len: int) -> None:
        self.grammar = grammar
        self._prompt_len = prompt_len
        self._matchers: dict[Row, Matcher] = {}  # of the rows last seen
        self._offsets: dict[Row, np.ndarray] = {}

    def make_ahead(self, input_ids: list[list[int]]) -> Future[None]:
        """Once this is done, a call with these ids costs next to nothing."""
        rows = {tuple(row[self._prompt_len :]) for row in input_ids}
        return self.grammar.thread.submit(self._make, rows)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        rows = [tuple(row) for row in input_ids[:, self._prompt_len :].tolist()]
        if self._offsets.keys() != (distinct := set(rows)):
            began = time.thread_time()
            self._make(distinct)
            self.grammar.is_slow |= time.thread_time() - began > _SLOW_S * len(distinct)
        made, self._offsets = self._offsets, {}
        if all(matcher.is_error() for matcher in self._matchers.values()):
            raise unusable(self._matchers[rows[0]].get_error())
        offsets = [made[row][: scores.shape[1]] for row in rows]
        stacked = offsets[0][None] if len(rows) == 1 else np.stack(offsets)
        return scores + to_device(stacked, torch.float32, scores.device)

    def _make(self, rows: set[Row]) -> None:
        grammar, matchers, offsets = self.grammar, {}, {}
        for row in rows:
            if not row:
                matchers[row], offsets[row] = grammar.start, grammar.first_offsets
                continue
            if len(row) > 1 and (parent := self._matchers.get(row[:-1])):
                matcher, known = parent.deep_copy() if len(rows) > 1 else parent, len(row) - 1
            else:
                matcher, known = grammar.copy_of_start(), 0
            ended = not grammar.end_ids.isdisjoint(row)  # and `ignore_eos` has kept it going
            length = next(i for i, t in enumerate(row) if t in grammar.end_ids) if ended else None
            matcher.consume_tokens(list(row[known:length]))
            matchers[row], offsets[row] = matcher, grammar.offsets(matcher, ended=ended)
        self._matchers, self._offsets = matchers, offsets


def mask_among(processors: Iterable[object]) -> GrammarMask | None:
    return next((each for each in processors if isinstance(each, GrammarMask)), None)


def unusable(reason: str) -> InvalidRequest:
    if "Current row has" in reason:  # llguidance's advice is about left recursion
        reason = "it allows too many things at one point"
    return InvalidRequest(f"structured_output cannot be used: {' '.join(reason.split())[:300]!r}")
