"""What a model must know of a text beside its tokens. It travels in the high bits of their ids."""

from dataclasses import dataclass

IN_SECOND_TEXT = 1 << 29
NOT_POOLED = 1 << 30
ID_MASK = IN_SECOND_TEXT - 1


@dataclass(frozen=True, slots=True)
class TextMarks:
    second_start: int = 0  # where a pair's second token type starts, if it has one
    num_unpooled: int = 0  # leading tokens, of a prompt that the model pools without

    def marked(self, token_ids: list[int]) -> list[int]:
        if start := self.second_start:
            token_ids = token_ids[:start] + [each | IN_SECOND_TEXT for each in token_ids[start:]]
        if end := self.num_unpooled:
            token_ids = [each | NOT_POOLED for each in token_ids[:end]] + token_ids[end:]
        return token_ids
