"""Where each token of a completion starts in the text that is returned, in code points."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from shoal.cluster.api.answer import AnswerPart
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.messages import TokenLogprob
from shoal.engine.text.detokenizer import Detokenizer


class PlacedToken(NamedTuple):
    token_id: int
    entry: TokenLogprob | None
    start: int


class Offsets:
    """Holds a token back while its start lies in text that a stop string may yet cut off."""

    def __init__(self, echo_len: int) -> None:
        self._echo_len = self._text_len = echo_len
        self._held: list[PlacedToken] = []

    def place(self, chunk: AnswerPart) -> list[PlacedToken]:
        self._text_len += len(chunk.text)
        for entry, start in zip(chunk.logprobs or (), chunk.text_starts or (), strict=True):
            self._held.append(PlacedToken(entry.token_id, entry, self._echo_len + start))
        count = bisect_right(self._held, self._text_len, key=lambda token: token.start)
        if chunk.finish_reason is not None:
            count = len(self._held)
        ready, self._held = self._held[:count], self._held[count:]
        return [token._replace(start=min(token.start, self._text_len)) for token in ready]


def spell_out(vocabulary: Vocabulary, token_ids: Sequence[int]) -> tuple[str, list[int]]:
    """The text of a prompt that was given as ids, and each token's start in it."""
    if not vocabulary.has_tokenizer:
        return "", [0] * len(token_ids)
    detokenizer = Detokenizer(vocabulary.decoding, [], skip_special=False)
    pieces, starts, length = [], [], 0
    for token_id in token_ids:
        pieces.append(detokenizer.push(token_id))
        starts.append(length + detokenizer.num_late_chars)
        length += len(pieces[-1])
    return "".join(pieces) + detokenizer.flush(), starts


def starts_in(vocabulary: Vocabulary, text: str, token_ids: list[int], special: bool) -> list[int]:
    """For a prompt that was given as text, which the tokenizer may have normalized or added to."""
    if not vocabulary.tokenizer.is_fast:  # only the Rust tokenizers remember where tokens came from
        skipped = {token_id for token_id in vocabulary.special_ids if special}
        shown = [token_id for token_id in token_ids if token_id not in skipped]
        starts = [*spell_out(vocabulary, shown)[1], len(text)]
        before = accumulate((token_id not in skipped for token_id in token_ids[:-1]), initial=0)
        return [min(starts[count], len(text)) for count in before]
    spans = vocabulary.tokenizer(
        text, add_special_tokens=special, return_offsets_mapping=True, verbose=False
    )["offset_mapping"]
    ends = accumulate((end for _, end in spans), max, initial=0)
    # A span may leave out its leading spaces, and an added BOS or EOS has an empty one.
    return [
        min(start, seen) if end else seen for (start, end), seen in zip(spans, ends, strict=False)
    ]
