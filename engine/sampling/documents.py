"""What has been written under a grammar, and the bit mask of the tokens that may come next."""

import time
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from shoal.engine.sampling.json_escapes import SlashSpellings

_SLOW_S = 0.02  # for one mask
_USUAL_S = 0.0002
_SMALLEST_BATCH = 8  # fewer masks are not worth waking other threads for
_TIMED_AFTER_SLOW_BATCH = 64  # masks


@dataclass(eq=False, slots=True)
class Grammar:
    """One request's. Its choices share it."""

    end_ids: frozenset[int]  # the request's, which need not be the tokenizer's
    own_end_ids: list[int]
    slashes: SlashSpellings | None  # if its only backslashes are in JSON strings
    mask_bytes: int  # for the model's tokens
    trie_words: int  # for the tokenizer's, which may be more
    pool: LLExecutor
    thread: Executor
    is_slow: bool  # then masks are made on `thread`, while the step loop serves others
    num_to_time: int = 0  # masks to make alone, to see whether it is what slowed a batch


@dataclass(eq=False, slots=True)
class OpenDocument:
    grammar: Grammar
    matcher: LLMatcher
    has_ended: bool = False  # and `ignore_eos` has kept it going
    is_in_escape: bool = False
    mask: memoryview | None = None  # once it has been made
    unread: list[int] = field(default_factory=list)  # by the matcher, until a mask is needed

    def fork(self) -> "OpenDocument":
        return replace(self, matcher=self.caught_up().deep_copy(), unread=[])

    def caught_up(self) -> LLMatcher:
        if self.unread:
            self.matcher.consume_tokens(self.unread)
            self.unread.clear()
        return self.matcher

    def push(self, token_id: int) -> None:
        self.mask, slashes, shown = None, self.grammar.slashes, [token_id]
        if self.has_ended or token_id in self.grammar.end_ids:
            self.has_ended = True
            return
        if slashes is not None:
            shown = slashes.respelled[self.is_in_escape].get(token_id, shown)
            self.is_in_escape = token_id in slashes.leaves_open[self.is_in_escape]
        self.unread += shown

    def allowed(self) -> memoryview:
        """It means nothing if the matcher is then in error."""
        if self.mask is not None:
            return self.mask
        grammar, began = self.grammar, time.thread_time()
        matcher = self.caught_up()
        found = 4 * grammar.trie_words if self.has_ended else matcher.compute_bitmask()
        mask = self.finish(memoryview(bytearray(found)))
        grammar.is_slow |= time.thread_time() - began > _SLOW_S
        grammar.num_to_time -= 1
        return mask

    def finish(self, mask: memoryview) -> memoryview:
        """Make the matcher's own mask into the document's."""
        grammar = self.grammar
        if grammar.slashes is not None and not self.has_ended:
            grammar.slashes.allow(mask, self.matcher, self.is_in_escape)
        for token_id in (*grammar.own_end_ids, *grammar.end_ids):
            mask[token_id // 8] &= ~(1 << token_id % 8)
        if self.has_ended or self.matcher.is_accepting():
            for token_id in grammar.end_ids:
                mask[token_id // 8] |= 1 << token_id % 8
        self.mask = mask[: grammar.mask_bytes]
        return self.mask


def make_masks_together(documents: list[OpenDocument]) -> None:
    """On all cores, for documents of one engine. Those left out make their own when asked."""
    batch = [
        d for d in documents if d.mask is None and not d.has_ended and d.grammar.num_to_time <= 0
    ]
    if len(batch) < _SMALLEST_BATCH:
        return
    grammar, began = batch[0].grammar, time.perf_counter()
    masks = np.empty((len(batch), grammar.trie_words), np.int32)
    if last_tokens := [(d.matcher, d.unread.pop()) for d in batch if len(d.unread) == 1]:
        grammar.pool.consume_token_par(last_tokens)
    fill_next_token_bitmask_par(
        grammar.pool, [(d.caught_up(), i) for i, d in enumerate(batch)], masks
    )
    for document, mask in zip(batch, masks.view(np.uint8), strict=True):
        document.finish(mask.data)
    if time.perf_counter() - began > _SLOW_S + len(batch) * _USUAL_S:
        for document in batch:
            document.grammar.num_to_time = _TIMED_AFTER_SLOW_BATCH
