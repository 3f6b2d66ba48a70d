"""The tokens by which a chat template marks its turns, and a way to encode text without them."""

import json
import re
import secrets
import threading
from collections.abc import Iterator
from typing import Any

_LOOKS_LIKE_ONE = re.compile("<[|\uff5c].*>|<.*[|\uff5c]>")
_NOTHING = "(?!)"


class ControlTokens:
    """Special tokens, and other added ones that the template writes. Safe between threads."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        special_ids = set(tokenizer.all_special_ids)
        self.ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip()
            and (token.special or token_id in special_ids or _is_markup(token.content, template))
        }
        self._id_set = set(self.ids.values())
        spellings = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, spellings)) or _NOTHING)
        self._secret = secrets.token_hex(12)
        self._aliases = re.compile(rf"{self._secret}(\d+)x")
        self._lock = threading.Lock()
        self._twin: tuple[Any, dict[int, int], set[int]] | None = None

    def spelt_in(self, text: str) -> list[int]:
        return [self.ids[spelling] for spelling in self.pattern.findall(text)]

    def among(self, token_ids: list[int]) -> list[int]:
        return [token_id for token_id in token_ids if token_id in self._id_set]

    def with_aliases(self, text: str) -> str:
        """Put a secret name in the place of each, for `encode_aliased`."""
        return self.pattern.sub(lambda found: self._alias(self.ids[found[0]]), text)

    def encode_aliased(self, text: str) -> list[int]:
        """Only an alias becomes a control token. A token's own spelling stays plain text."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return list(self._encode_in_pieces(text))
        twin, originals, of_aliases = self._twin_tokenizer()
        token_ids: list[int] = []
        for own_id in twin.encode(text, add_special_tokens=False).ids:
            token_id = originals.get(own_id, own_id)
            token_ids += [token_id] if own_id in of_aliases else self._as_text(token_id)
        return token_ids

    def _alias(self, token_id: int) -> str:
        return f"{self._secret}{token_id}x"

    def _twin_tokenizer(self) -> tuple[Any, dict[int, int], set[int]]:
        """A copy that knows them only by alias, and so treats the text around them the same.

        With it come the original id of each of its added tokens, and the ids of the aliases.
        """
        with self._lock:
            if self._twin is None:
                backend = self._tokenizer.backend_tokenizer
                saved = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
                for token in (added := saved["added_tokens"]):
                    if token["id"] in self._id_set:
                        token["content"] = self._alias(token["id"])
                twin = type(backend).from_str(json.dumps(saved))
                originals = {twin.token_to_id(token["content"]): token["id"] for token in added}
                aliases = {own for own, original in originals.items() if original in self._id_set}
                self._twin = twin, originals, aliases
            return self._twin

    def _encode_in_pieces(self, text: str) -> Iterator[int]:
        """For a tokenizer that is written in Python, and so cannot be copied."""
        for index, piece in enumerate(self._aliases.split(text)):
            if index % 2:
                yield int(piece)
                continue
            plain = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            for token_id in self._tokenizer.encode(piece, **plain):
                yield from self._as_text(token_id)

    def _as_text(self, token_id: int) -> list[int]:
        """A Unigram vocabulary can reach a control token by itself. Then it is spelt by letter."""
        tokenizer = self._tokenizer
        if token_id not in self._id_set or token_id == tokenizer.unk_token_id:
            return [token_id]
        letters = tokenizer.convert_tokens_to_ids(list(tokenizer.convert_ids_to_tokens(token_id)))
        return [letter for letter in letters if letter is not None and letter not in self._id_set]


def _is_markup(spelling: str, template: str) -> bool:
    is_word = spelling.strip().replace("_", "").isalnum() or len(spelling.strip()) < 3
    return not is_word and (
        spelling.replace("/", "", 1) in template
        or spelling in template
        or bool(_LOOKS_LIKE_ONE.fullmatch(spelling))
    )
