"""Turns tokens into text as they arrive, never ending in part of a character."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # how the first bytes of a character decode
_MAX_CONTEXT_TOKENS = 6
_MAX_WINDOW_TOKENS = 64
# Under these decoders a token of whole characters reads the same after any other text.
_CONTEXT_FREE = (
    ["ByteLevel"],
    ["Metaspace"],
    ["Replace", "ByteFallback", "Fuse"],
    ["Replace", "ByteFallback", "Fuse", "Strip"],
)


class TokenDecoder:
    """What decoding asks of a tokenizer."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special_ids = frozenset(
            [*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)]
        )
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        stages = re.findall(
            r"(?!Sequence|String)\b(\w+)\(", str(self._backend and self._backend.decoder)
        )
        self.is_context_free = stages in _CONTEXT_FREE
        # Of such tokens, as they are met: the text, and its length with nothing before it.
        self.known_texts: dict[int, tuple[str, int]] = {}

    def decode(self, token_ids: list[int]) -> str:
        if self._backend is not None:  # several times faster than the wrapper
            return str(self._backend.decode(token_ids, skip_special_tokens=False))
        known = [token for token in token_ids if token < len(self.tokenizer)]
        return str(self.tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def extensions(self, token_id: int) -> list[int]:
        """The tokens whose text starts with this token's, itself included."""
        if token_id in self.special_ids or token_id >= len(self.tokenizer):
            return [token_id]
        piece = self.tokenizer.convert_ids_to_tokens([token_id])[0]
        start = bisect_left(self._sorted_pieces, (piece, 0))
        stop = bisect_left(self._sorted_pieces, (piece + "\U0010ffff", 0))
        return [i for _, i in self._sorted_pieces[start:stop] if i not in self.special_ids]

    @cached_property
    def special_texts(self) -> dict[int, str]:
        ids = sorted(self.special_ids)
        return dict(zip(ids, self.tokenizer.convert_ids_to_tokens(ids), strict=True))

    @cached_property
    def _sorted_pieces(self) -> list[tuple[str, int]]:
        return sorted(self.tokenizer.get_vocab().items())


class Detokenizer:
    """Decodes a short window that starts with tokens already read, because a token's text can
    depend on the one before it: SentencePiece drops the space at the start of a text.

    No attribute is changed in place, so `copy.copy` forks it.
    """

    def __init__(
        self, vocabulary: TokenDecoder, prompt_ids: Sequence[int], skip_special: bool = True
    ) -> None:
        self.num_late_chars = 0  # of the last push's text: broken bytes of earlier tokens
        self._num_broken = 0
        self._decode, self._known_texts = vocabulary.decode, vocabulary.known_texts
        self._is_context_free = vocabulary.is_context_free
        self._skipped = vocabulary.special_ids if skip_special else frozenset()
        self._window: list[int] = []
        self._num_read_tokens = self._num_read_chars = 0
        tail = [t for t in prompt_ids[-4 * _MAX_CONTEXT_TOKENS :] if t not in self._skipped]
        for count in range(1, min(len(tail), _MAX_CONTEXT_TOKENS) + 1):
            if _PARTIAL not in self._decode(tail[-count:]):
                self._restart(tail[-count:])
                if self._num_read_chars:  # an id with no text is no context
                    break

    def push(self, token_id: int) -> str:
        self.num_late_chars = 0
        if token_id in self._skipped:
            return ""
        is_settled = self._num_read_tokens == len(self._window) and not self._num_broken
        if (follows_text := is_settled and self._num_read_chars) and token_id in self._known_texts:
            new, self._num_read_chars = self._known_texts[token_id]
            self._window, self._num_read_tokens = [token_id], 1
            return new
        self._window = [*self._window, token_id]
        text = self._decode(self._window)
        whole = text.rstrip(_PARTIAL)
        new = whole[self._num_read_chars :]
        if new and len(whole) == len(text):
            self._restart(self._window[self._num_read_tokens :])
            if follows_text and self._is_context_free and _PARTIAL not in text:
                self._known_texts[token_id] = new, self._num_read_chars
        elif len(self._window) > _MAX_WINDOW_TOKENS:  # only the last bytes can still be completed
            held = int(text.endswith(_PARTIAL))
            new = text[self._num_read_chars : len(text) - held]
            self._restart(self._window[-_MAX_CONTEXT_TOKENS:])
            self._num_read_chars -= held
        else:
            self._num_read_chars += len(new)
        if self._num_broken:
            self.num_late_chars = min(self._num_broken, len(new) - len(new.lstrip(_PARTIAL)))
        self._num_broken = len(text) - len(whole)
        return new

    def flush(self) -> str:
        """What was held back in the hope that later tokens would complete it."""
        return self._decode(self._window)[self._num_read_chars :]

    def _restart(self, read: list[int]) -> None:
        self._window = read
        self._num_read_tokens, self._num_read_chars = len(read), len(self._decode(read))
