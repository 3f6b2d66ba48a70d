"""Feeds a reader with tokens, and counts those that were reasoning."""

import copy

from shoal.engine.chat.reading.reader import Piece, ReplyReader
from shoal.engine.messages import FinishReason
from shoal.engine.text.detokenizer import Detokenizer, TokenDecoder


class TokenReader:
    """A request has one that has read nothing, and each of its choices forks that."""

    def __init__(
        self, reader: ReplyReader, decoder: TokenDecoder, before: list[int], skips_special: bool
    ) -> None:
        self.reader = reader
        self.num_thought = 0  # tokens between the reasoning's markers
        self.num_unsure = 0  # those since, which may prove to be its closer
        self._detokenizer = Detokenizer(decoder, before, skip_special=False)
        self._skipped = decoder.special_ids if skips_special else frozenset()

    @property
    def is_in_character(self) -> bool:
        return bool(self._detokenizer.flush())

    def fork(self) -> "TokenReader":
        twin = copy.copy(self)
        twin.reader, twin._detokenizer = self.reader.fork(), copy.copy(self._detokenizer)
        return twin

    def push(self, token_id: int) -> list[Piece]:
        reader = self.reader
        was_thinking = reader.is_thinking
        if sign := reader.alphabet.sign_of_id.get(token_id):
            spelling = reader.alphabet.spelt[ord(sign)]
            text = sign.join(self._detokenizer.push(token_id).rsplit(spelling, 1))
        elif token_id in self._skipped and not reader.is_in_call:
            text = ""
        else:
            text = self._detokenizer.push(token_id)
        pieces = reader.feed(text)
        self.num_unsure = self.num_unsure + 1 if was_thinking and reader.is_thinking else 0
        if self.num_unsure and not reader.held:
            self.num_thought, self.num_unsure = self.num_thought + self.num_unsure, 0
        return pieces

    def finish(self, ending: FinishReason) -> list[Piece]:
        self.num_thought, self.num_unsure = self.num_thought + self.num_unsure, 0
        return self.reader.feed(self._detokenizer.flush(), ending)
