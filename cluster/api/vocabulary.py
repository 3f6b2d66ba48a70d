"""Text to token ids and back, and the exact bytes of single tokens."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast

from shoal.engine.errors import InvalidRequest
from shoal.engine.text.detokenizer import TokenDecoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE writes visible bytes as themselves, and the rest from U+0100 up."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(0x100 + i): b for i, b in enumerate(hidden)}


_BYTE_OF = _byte_of_character()


class Vocabulary:
    """Safe to share between threads. A checkpoint with no tokenizer takes only token ids."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase | None", size: int) -> None:
        self._tokenizer = tokenizer
        self._bytes: dict[int, bytes] = {}
        self.size = size
        self.added_ids: dict[str, int] = {}
        self.special_ids: set[int] = set()
        self.has_tokenizer = tokenizer is not None
        self._decoder = ""  # its description, which says how pieces spell bytes
        if tokenizer is None:
            return
        for token_id, token in tokenizer.added_tokens_decoder.items():
            self.added_ids[token.content] = token_id
            if token.special:
                self.special_ids.add(token_id)
        if decoder := getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None):
            self._decoder = json.dumps(json.loads(decoder.__getstate__()), ensure_ascii=False)
        # The first call switches saved padding and truncation off, which threads must not race.
        self.encode("", add_special_tokens=False)

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        if self._tokenizer is None:
            raise InvalidRequest("this model has no tokenizer, so it takes only token ids")
        return self._tokenizer

    @cached_property
    def decoding(self) -> TokenDecoder:
        return TokenDecoder(self.tokenizer)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return cast(list[int], ids)

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Between whatever the tokenizer puts around a text, such as a BOS."""
        bare, full = (self.encode("a", add_special_tokens=add) for add in (False, True))
        start = next(i for i in range(len(full)) if full[i : i + len(bare)] == bare)
        return [*full[:start], *token_ids, *full[start + len(bare) :]]

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """With no special tokens. One call costs far less than one for each text."""
        batch = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return cast(list[list[int]], batch["input_ids"])

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text = self.tokenizer.decode(
            list(token_ids),
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return cast(str, text)

    def check(self, token_ids: Sequence[int], name: str) -> None:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self.size:
            wrong = next(token for token in token_ids if not 0 <= token < self.size)
            raise InvalidRequest(
                f"{name}: token id {wrong} is outside the vocabulary, 0 to {self.size - 1}"
            )

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to the text. Decoding it alone would lose spaces and part bytes."""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._look_up(token_id)
        return known

    def token_text(self, token_id: int) -> str:
        """The token as OpenAI shows it, which keeps different part characters apart."""
        data = self.token_bytes(token_id)
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _look_up(self, token_id: int) -> bytes:
        piece = self._tokenizer.convert_ids_to_tokens(token_id) if self._tokenizer else None
        if not isinstance(piece, str):  # embeddings are often padded past the last token
            return b""
        if piece in self.added_ids:
            return piece.encode()
        if "ByteLevel" in self._decoder and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if "ByteFallback" in self._decoder and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if "▁" in self._decoder or "▁" in piece:
            return piece.replace("▁", " ").encode()
        return self.decode([token_id]).encode()
