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

    def allow(self, mask: memoryview, matcher: LLMatcher, is_open: bool) -> None:
        """Add to a matcher's mask the tokens that it takes once they are respelled."""
        for token_id, shown in self.respelled[is_open].items():
            if matcher.validate_tokens(shown) == len(shown):
                mask[token_id // 8] |= 1 << token_id % 8
