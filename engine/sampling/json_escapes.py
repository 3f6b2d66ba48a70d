r"""Lets a JSON string hold `\/`, the one escape that llguidance has no option for.

Without it, a model that has written the backslash is made to finish some other escape. The matcher
is shown a plain slash in its place, or `\u002f` if it has already seen the backslash.
"""

import re

from llguidance import LLMatcher, LLTokenizer

_ESCAPE = re.compile(r"\\.", re.DOTALL)


class SlashSpellings:
    """For one vocabulary. Each table is indexed by whether an escape is open before the token."""

    def __init__(self, trie: LLTokenizer) -> None:
        self.respelled: tuple[dict[int, list[int]], ...] = ({}, {})
        self.leaves_open: tuple[set[int], ...] = (set(), set())
        for token_id in range(trie.vocab_size):
            data = trie.decode_bytes([token_id])
            if (b"\\" not in data and data != b"/") or trie.is_special_token(token_id):
                continue
            for is_open in (False, True):
                text = "\\" * is_open + data.decode(errors="replace")
                if _ESCAPE.sub("", text).endswith("\\"):
                    self.leaves_open[is_open].add(token_id)
                shown = text.replace("/", "u002f", is_open and data.startswith(b"/"))
                shown = _ESCAPE.sub(lambda found: "/" if found[0] == "\\/" else found[0], shown)
                if shown != text and data.isascii():
                    self.respelled[is_open][token_id] = trie.greedy_tokenize(shown[is_open:])


class JsonMatcher:
    """An `LLMatcher` for a grammar whose only backslashes are in JSON strings."""

    def __init__(
        self, matcher: LLMatcher, spellings: SlashSpellings, is_open: bool = False
    ) -> None:
        self._matcher, self._spellings = matcher, spellings
        self._is_open = is_open
        self.is_accepting, self.is_error = matcher.is_accepting, matcher.is_error
        self.get_error = matcher.get_error

    def deep_copy(self) -> "JsonMatcher":
        return JsonMatcher(self._matcher.deep_copy(), self._spellings, self._is_open)

    def consume_tokens(self, token_ids: list[int]) -> None:
        shown = []
        for token_id in token_ids:
            shown += self._spellings.respelled[self._is_open].get(token_id, [token_id])
            self._is_open = token_id in self._spellings.leaves_open[self._is_open]
        self._matcher.consume_tokens(shown)

    def compute_bitmask(self) -> bytearray:
        mask = bytearray(self._matcher.compute_bitmask())
        for token_id, shown in self._spellings.respelled[self._is_open].items():
            if self._matcher.validate_tokens(shown) == len(shown):
                mask[token_id // 8] |= 1 << token_id % 8
        return mask
