"""A call's prompts as token ids. Tokenizing costs as much as the context holds, and no more."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from shoal.cluster.api.call import ALL, Call, Prompt
from shoal.cluster.api.limits import PromptTooLong, check_input
from shoal.cluster.api.model import ServedModel
from shoal.cluster.api.settings import Limits
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.chat.conversation import Chat
from shoal.engine.text.chat_prompt import Encode

_PIECE = 2**14  # characters
_CUT_TOKENS = 32  # more than cutting a text can add to its count
_USUAL_BYTES = 6  # for each token; a text within this of the limit is simply encoded


@dataclass(frozen=True, slots=True)
class Room:
    """The tokens that a prompt may have, and whether more are cut from one side or refused."""

    field: str
    most: int
    why: str
    cut_side: Literal["left", "right"] | None = None

    def fit(self, text: str, encode: Encode) -> str:
        """Count a long text in pieces from the side that is kept, until it is plainly too long."""
        if len(text) <= _PIECE or len(text.encode(errors="replace")) <= _USUAL_BYTES * self.most:
            return text
        count, starts = 0, range(0, len(text), _PIECE)
        for start in starts if self.cut_side == "right" else reversed(starts):
            count += len(encode(text[start : start + _PIECE])) - _CUT_TOKENS
            if count <= self.most:
                continue
            if self.cut_side is None:
                raise self.refusal(f"over {count}")
            # With one piece more, the kept tokens are the whole's.
            if self.cut_side == "right":
                return text[: start + 2 * _PIECE]
            return text[max(start - _PIECE, 0) :]
        return text

    def encode(self, text: str, vocabulary: Vocabulary, *, add_special_tokens: bool) -> list[int]:
        fitted = self.fit(text, partial(vocabulary.encode, add_special_tokens=False))
        return vocabulary.encode(fitted, add_special_tokens=add_special_tokens)

    def refusal(self, count: object, remark: str = "") -> PromptTooLong:
        """Client libraries look for these words."""
        return PromptTooLong(
            f"{self.field}: the prompt is too long. It has {count} tokens, and {self.why}{remark}"
        )


def room_for(field: str, max_model_len: int | None, limits: Limits) -> Room:
    if max_model_len is None:
        most = limits.max_prompt_tokens
        return Room(field, most, f"the limit is {most} (limits.max_prompt_tokens)")
    why = f"this model's maximum context length is {max_model_len} tokens"
    return Room(field, max_model_len, why)


def tokenize(call: Call, model: ServedModel, room: Room, limits: Limits) -> Iterator[list[int]]:
    """The ids of each prompt, one at a time, so that the first bad one ends the work."""
    check_input(call, limits)
    kept = _fitting(call, model, room) if call.kept_tokens == ALL else call.kept_tokens
    has_images = bool(kept is not None and call.chat and call.chat.images)
    if kept is not None and kept <= room.most and not has_images:
        room = Room(room.field, kept, room.why, call.cut_side)
    sources: list[Prompt | Chat] = [*call.prompts] if call.chat is None else [call.chat]
    for source in sources:
        ids = _encode(source, model, room, call.add_special_tokens)
        if kept is not None and len(ids) > kept:
            if has_images:
                raise PromptTooLong(
                    f"truncate_prompt_tokens: a prompt with images cannot be cut, and this one has "
                    f"{len(ids)} tokens"
                )
            head, tail = added_tokens(call, source, model.vocabulary, kept)
            middle, count = ids[head : len(ids) - tail], kept - head - tail
            start = 0 if call.cut_side == "right" else len(middle) - count
            ids = [*ids[:head], *middle[start : start + count], *ids[len(ids) - tail :]]
        yield ids


def added_tokens(
    call: Call, source: Prompt | Chat, vocabulary: Vocabulary, kept: int
) -> tuple[int, int]:
    """How many tokens the tokenizer puts before and after a text. A cut keeps them if it can."""
    if not isinstance(source, str) or call.add_special_tokens is False:
        return 0, 0
    around = vocabulary.with_special_tokens([-1])
    head = around.index(-1)
    return (head, len(around) - head - 1) if len(around) - 1 <= kept else (0, 0)


def _fitting(call: Call, model: ServedModel, room: Room) -> int:
    """Leaves room for the output, which may claim half of the context at most."""
    if model.form.own_length(room.most) < room.most:  # the output has a context of its own
        return room.most
    wanted = model.defaults.fill(call.options, lowest=call.protocol_defaults).max_new_tokens
    return room.most - min(1 if wanted is None else wanted, room.most // 2)


def _encode(
    source: Prompt | Chat, model: ServedModel, room: Room, add_special: bool | None
) -> list[int]:
    vocabulary = model.vocabulary
    if isinstance(source, str):
        return room.encode(source, vocabulary, add_special_tokens=add_special is not False)
    if isinstance(source, Chat):
        ids = model.template.encode(source, room.fit)
        return vocabulary.with_special_tokens(ids) if add_special else ids
    vocabulary.check(source, "prompt")
    return source
