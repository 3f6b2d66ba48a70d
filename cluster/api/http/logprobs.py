"""Log-probabilities in the three shapes that clients read: completions', chat's and vLLM's."""

import codecs
from collections.abc import Sequence

from shoal.cluster.api.parsing import Json
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.messages import TokenLogprob

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Offsets:
    """Where each token of one choice starts in its text, in code points."""

    def __init__(self, vocabulary: Vocabulary, *, skips_special: bool) -> None:
        self._vocabulary = vocabulary
        self._skips_special = skips_special
        self._decoder = _Utf8Decoder("replace")
        self._position = 0

    def through_prompt(self, token_ids: Sequence[int], text: str) -> list[int]:
        """The tokenizer may have added to the text: a BOS, or a leading space."""
        starts = []
        for token_id in token_ids:
            starts.append(self._position)
            piece = self._decoder.decode(self._vocabulary.token_bytes(token_id))
            if text.startswith(piece, self._position):
                self._position += len(piece)
            elif token_id not in self._vocabulary.special_ids:
                self._position = min(self._position + len(piece.removeprefix(" ")), len(text))
        self._position = len(text)
        return starts

    def through_output(self, token_ids: Sequence[int], text: str) -> list[int]:
        """`text` may lag behind. An encoder-decoder's lacks the space of its first token."""
        starts = []
        for token_id in token_ids:
            starts.append(self._position)
            if not (self._skips_special and token_id in self._vocabulary.special_ids):
                piece = self._decoder.decode(self._vocabulary.token_bytes(token_id))
                dropped = self._position == 0 and text[:1] not in ("", " ")
                self._position += len(piece.removeprefix(" ") if dropped else piece)
        return starts


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary, *, as_ids: bool) -> None:
        self._bytes = vocabulary.token_bytes
        self._name = "token_id:{}".format if as_ids else vocabulary.token_text

    def for_completion(
        self, token_ids: Sequence[int], entries: Sequence[TokenLogprob | None], offsets: list[int]
    ) -> Json:
        return {
            "tokens": [self._name(token_id) for token_id in token_ids],
            "token_logprobs": [None if entry is None else entry.logprob for entry in entries],
            "top_logprobs": [None if entry is None else self._by_name(entry) for entry in entries],
            "text_offset": offsets,
        }

    def for_chat(self, entries: Sequence[TokenLogprob]) -> Json:
        content = [
            self._chat_token(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._chat_token(*pair) for pair in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def for_prompt(self, entries: Sequence[TokenLogprob | None]) -> list[Json | None]:
        return [None if entry is None else self._by_id(entry) for entry in entries]

    def _by_name(self, entry: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Where two share a name, the likelier wins."""
        named: dict[str, float] = {}
        for token_id, logprob in [*entry.top, (entry.token_id, entry.logprob)]:
            named.setdefault(self._name(token_id), logprob)
        return named

    def _by_id(self, entry: TokenLogprob) -> Json:
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(entry.top, 1)}
        return {
            str(token): {
                "logprob": value,
                "rank": ranks.get(token),
                "decoded_token": self._name(token),
            }
            for token, value in [(entry.token_id, entry.logprob), *entry.top]
        }

    def _chat_token(self, token_id: int, logprob: float) -> Json:
        data = list(self._bytes(token_id))
        return {"token": self._name(token_id), "logprob": logprob, "bytes": data}
