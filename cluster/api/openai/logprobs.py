"""Log-probabilities in the three shapes that clients read: completions', chat's and vLLM's."""

from collections.abc import Sequence

import msgspec

from shoal.cluster.api.openai.offsets import PlacedToken
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.messages import TokenLogprob
from shoal.engine.parsing import Json


def _encoded(value: object) -> msgspec.Raw:
    """A token's alternatives take a sixth of the memory as JSON that they do as objects."""
    return msgspec.Raw(msgspec.json.encode(value))


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary, *, as_ids: bool) -> None:
        self._bytes = vocabulary.token_bytes
        self._name = "token_id:{}".format if as_ids else vocabulary.token_text

    def for_completion(self, tokens: Sequence[PlacedToken]) -> Json:
        entries = [token.entry for token in tokens]
        return {
            "tokens": [self._name(token.token_id) for token in tokens],
            "token_logprobs": [None if entry is None else entry.logprob for entry in entries],
            "top_logprobs": [
                None if entry is None else _encoded(self._by_name(entry)) for entry in entries
            ],
            "text_offset": [token.start for token in tokens],
        }

    def for_chat(self, entries: Sequence[TokenLogprob]) -> Json:
        content = [
            _encoded(
                self._chat_token(entry.token_id, entry.logprob)
                | {"top_logprobs": [self._chat_token(*pair) for pair in entry.top]}
            )
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def for_prompt(self, entries: Sequence[TokenLogprob | None]) -> list[msgspec.Raw | None]:
        return [None if entry is None else _encoded(self._by_id(entry)) for entry in entries]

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
