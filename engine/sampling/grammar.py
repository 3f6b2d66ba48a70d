"""Structured output: turns a schema, regex, choice or grammar into llguidance's matcher."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from shoal.engine.chat.reply_plan import ReplyPlan
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import ANY_ESCAPE, StructuredOutput
from shoal.engine.sampling.documents import Grammar, OpenDocument
from shoal.engine.sampling.edits import mask_bytes
from shoal.engine.sampling.grammar_mask import unusable
from shoal.engine.sampling.grammar_text import grammar_text
from shoal.engine.sampling.grammar_trial import on_deep_stack, parser_limits
from shoal.engine.sampling.json_escapes import SlashSpellings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_MASK_THREADS = 8
_USUAL_PARTS = 400  # properties and alternatives; with more, a mask can take a tenth of a second


class GrammarCompiler:
    """Thread-safe, and slow enough that it must stay off the step loop."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", vocab_size: int) -> None:
        self._tokenizer: Any = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None
        self._threads: WeakValueDictionary[str, ThreadPoolExecutor] = WeakValueDictionary()

    def compile(
        self,
        shape: StructuredOutput | None,
        plan: ReplyPlan | None,
        end_ids: list[int],
        tenant: str,
    ) -> OpenDocument:
        """An empty document, for each choice to fork."""
        if not end_ids:
            raise InvalidRequest("structured output needs an eos_token_id to end a document")
        text = grammar_text(shape, plan)
        try:
            is_large = (
                not (shape and shape.choice) and text.count(":") + text.count("|") > _USUAL_PARTS
            )
            trie, limits = self._token_trie(), parser_limits(roomy=is_large)
            matcher = on_deep_stack(lambda: LLMatcher(trie, text, log_level=0, limits=limits))
            matcher.compute_bitmask()  # a grammar that nothing satisfies fails here
        except (ValueError, RecursionError) as error:
            raise unusable(str(error)) from None
        if matcher.is_error():
            raise unusable(matcher.get_error())
        own = shape and (shape.grammar or shape.regex or "".join(shape.choice or ()))
        is_all_json = ANY_ESCAPE in (own or text)  # free text is not harmed by it
        with self._lock:
            thread = self._threads.setdefault(tenant, ThreadPoolExecutor(1, "shoal-masks"))
        grammar = Grammar(
            end_ids=frozenset(end_ids),
            own_end_ids=list(trie.eos_tokens),
            slashes=self._slashes if is_all_json else None,
            mask_bytes=mask_bytes(self._vocab_size),
            trie_words=mask_bytes(trie.vocab_size) // 4,
            pool=self._pool,
            thread=thread,
            is_slow=is_large,
        )
        document = OpenDocument(grammar, matcher)
        document.allowed()
        return document

    @cached_property
    def _pool(self) -> LLExecutor:
        return LLExecutor(min(os.cpu_count() or 1, _MOST_MASK_THREADS))

    @cached_property
    def _slashes(self) -> SlashSpellings:
        return SlashSpellings(self._token_trie())

    def _token_trie(self) -> LLTokenizer:
        with self._lock:
            if self._trie is None:  # it takes about a second, so it waits for its first use
                size = max(self._vocab_size, len(self._tokenizer))
                self._trie = from_tokenizer(self._tokenizer, n_vocab=size)
            return self._trie
