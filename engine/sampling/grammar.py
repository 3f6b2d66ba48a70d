"""Structured output: turns a schema, regex, choice or grammar into llguidance's matcher."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLTokenizer, grammar_from
from llguidance.hf import from_tokenizer

from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import ANY_ESCAPE, StructuredOutput
from shoal.engine.sampling.grammar_mask import Grammar, unusable
from shoal.engine.sampling.grammar_trial import fault_in, on_deep_stack, parser_limits
from shoal.engine.sampling.json_escapes import JsonMatcher, SlashSpellings
from shoal.engine.text import lark

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Unbounded, whitespace lets a model stall until the length limit.
MAX_WHITESPACE = 16
_WHITESPACE = rf"[\x20\x0A\x0D\x09]{{1,{MAX_WHITESPACE}}}"
_SCHEMA_IN_LARK = re.compile(r"(?<=[\s:(|])%json\s*\{(\s*\})?")
_USUAL_PARTS = 400  # properties and alternatives; with more, a mask can take a tenth of a second


class GrammarCompiler:
    """Thread-safe, and slow enough that it must stay off the step loop."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int) -> None:
        self._tokenizer: Any = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None
        self._threads: WeakValueDictionary[str, ThreadPoolExecutor] = WeakValueDictionary()

    def compile(self, shape: StructuredOutput, end_ids: list[int], tenant: str) -> Grammar:
        if not end_ids:
            raise InvalidRequest("structured output needs an eos_token_id to end a document")
        try:
            text = _grammar(shape)
            if fault := fault_in(text):
                raise ValueError(fault)
            is_large = shape.choice is None and text.count(":") + text.count("|") > _USUAL_PARTS
            trie, limits = self._token_trie(), parser_limits(roomy=is_large)
            matcher = on_deep_stack(lambda: LLMatcher(trie, text, log_level=0, limits=limits))
            matcher.compute_bitmask()  # a grammar that nothing satisfies fails here
        except (ValueError, RecursionError) as error:
            raise unusable(str(error)) from None
        if matcher.is_error():
            raise unusable(matcher.get_error())
        is_all_json = ANY_ESCAPE in (shape.grammar or text)  # a tool's grammar names it itself
        start = JsonMatcher(matcher, self._slashes) if is_all_json else matcher
        with self._lock:
            thread = self._threads.setdefault(tenant, ThreadPoolExecutor(1, "shoal-masks"))
        return Grammar(start, frozenset(end_ids), list(trie.eos_tokens), thread, is_large)

    @cached_property
    def _slashes(self) -> SlashSpellings:
        return SlashSpellings(self._token_trie())

    def _token_trie(self) -> LLTokenizer:
        with self._lock:
            if self._trie is None:  # it takes about a second, so it waits for its first use
                size = max(self._vocab_size, len(self._tokenizer))
                self._trie = from_tokenizer(self._tokenizer, n_vocab=size)
            return self._trie


def _grammar(shape: StructuredOutput) -> str:
    if shape.regex is not None:
        return grammar_from("regex", shape.regex)
    if shape.choice is not None:
        # As one terminal, they cost the parser one item however many they are.
        return f"start: CHOICE\nCHOICE: {' | '.join(map(lark.literal, shape.choice))}"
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
