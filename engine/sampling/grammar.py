"""Structured output: llguidance decides which tokens may come next."""

import json
import re
import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.hf import from_tokenizer
from torch import Tensor

from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import ANY_ESCAPE, StructuredOutput
from shoal.engine.sampling.json_escapes import JsonMatcher, SlashSpellings
from shoal.engine.sampling.ops import BANNED, to_device

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Matcher = LLMatcher | JsonMatcher

# Unbounded, whitespace lets a model stall until the length limit.
MAX_WHITESPACE = 16
_WHITESPACE = rf"[\x20\x0A\x0D\x09]{{1,{MAX_WHITESPACE}}}"
_SCHEMA_IN_LARK = re.compile(r"(?<=[\s:(|])%json\s*\{(\s*\})?")

# What each byte of llguidance's bit mask adds to eight scores.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_OFFSETS = np.where(_BITS, 0.0, BANNED).astype(np.float32)


class GrammarCompiler:
    """Thread-safe, and slow enough that it must stay off the step loop."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int) -> None:
        self._tokenizer: Any = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None

    def compile(self, shape: StructuredOutput, end_ids: list[int]) -> Matcher:
        """A matcher at the start of a document."""
        if not end_ids:
            raise InvalidRequest("structured output needs an eos_token_id to end a document")
        try:
            limits = LLParserLimits(verbose_errors=False)
            grammar = _grammar(shape)
            matcher = LLMatcher(self._token_trie(), grammar, log_level=0, limits=limits)
            matcher.compute_bitmask()  # a grammar that nothing satisfies fails here
        except (ValueError, RecursionError) as error:
            raise _unusable(str(error)) from None
        if matcher.is_error():
            raise _unusable(matcher.get_error())
        is_all_json = ANY_ESCAPE in (shape.grammar or grammar)  # a tool's grammar names it itself
        return JsonMatcher(matcher, self._slashes) if is_all_json else matcher

    @cached_property
    def _slashes(self) -> SlashSpellings:
        return SlashSpellings(self._token_trie())

    @property
    def own_end_ids(self) -> list[int]:
        return list(self._token_trie().eos_tokens)

    def _token_trie(self) -> LLTokenizer:
        with self._lock:
            if self._trie is None:  # it takes about a second, so it waits for its first use
                size = max(self._vocab_size, len(self._tokenizer))
                self._trie = from_tokenizer(self._tokenizer, n_vocab=size)
            return self._trie


class GrammarMask:
    """A logits processor. It finds each row's state from `input_ids` alone, so that it survives
    beams changing places, speculation and resuming."""

    def __init__(
        self, start: Matcher, prompt_len: int, end_ids: list[int], own_end_ids: list[int]
    ) -> None:
        self._start = start
        self._prompt_len = prompt_len
        self._end_ids = end_ids  # the request's, which need not be the tokenizer's
        self._own_end_ids = own_end_ids
        self._matchers: dict[tuple[int, ...], Matcher] = {}  # of the rows last seen

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        rows = [tuple(row) for row in input_ids[:, self._prompt_len :].tolist()]
        self._matchers = {row: self._advance(row, len(rows) > 1) for row in set(rows)}
        if all(matcher.is_error() for matcher in self._matchers.values()):
            raise _unusable(self._matchers[rows[0]].get_error())
        offsets = [self._offsets(self._matchers[row], row, scores.shape[1]) for row in rows]
        stacked = offsets[0][None] if len(rows) == 1 else np.stack(offsets)
        return scores + to_device(stacked, torch.float32, scores.device)

    def _advance(self, row: tuple[int, ...], shared: bool) -> Matcher:
        if row and (parent := self._matchers.get(row[:-1])):
            matcher, known = parent.deep_copy() if shared else parent, len(row) - 1
        else:
            matcher, known = self._start.deep_copy(), 0
        matcher.consume_tokens(list(row[known : self._document_len(row)]))
        return matcher

    def _document_len(self, row: tuple[int, ...]) -> int:
        return min((row.index(end) for end in self._end_ids if end in row), default=len(row))

    def _offsets(self, matcher: Matcher, row: tuple[int, ...], width: int) -> np.ndarray:
        ended = self._document_len(row) < len(row)  # and `ignore_eos` has kept it going
        if ended or matcher.is_error():
            offsets = np.full(width, BANNED, np.float32)
        else:
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            offsets = _OFFSETS.take(mask, axis=0).reshape(-1)
            offsets[self._own_end_ids] = BANNED
        complete = not matcher.is_error() and (ended or matcher.is_accepting())
        offsets[self._end_ids] = 0.0 if complete else BANNED
        return offsets[:width]


def _grammar(shape: StructuredOutput) -> str:
    if shape.regex is not None:
        return grammar_from("regex", shape.regex)
    if shape.choice is not None:
        return grammar_from("choice", json.dumps(shape.choice))
    if shape.grammar is not None:
        return grammar_from("grammar", _SCHEMA_IN_LARK.sub(_with_any_escape, shape.grammar))
    schema = dict({"type": "object"} if shape.json_schema is None else shape.json_schema)
    schema.pop("x-guidance", None)  # it could switch off validation or the bound on whitespace
    return LLMatcher.grammar_from_json_schema(
        json.dumps(schema), overrides={"whitespace_pattern": _WHITESPACE, ANY_ESCAPE: True}
    )


def _with_any_escape(opening: re.Match[str]) -> str:
    """A schema that has its own `x-guidance` keeps it, as the later of two keys wins."""
    return f'%json {{"x-guidance": {{"{ANY_ESCAPE}": true}}{opening[1] or ","}'


def _unusable(reason: str) -> InvalidRequest:
    return InvalidRequest(f"structured_output cannot be used: {' '.join(reason.split())[:300]!r}")
