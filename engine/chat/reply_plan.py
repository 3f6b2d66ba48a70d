"""What an engine must know to shape and read one chat's reply."""

from typing import Literal

import msgspec

from shoal.engine.chat.formats.description import ReplyFormat

# "start": the model may yet think. "answer": text or a call comes next.
Phase = Literal["start", "reasoning", "answer", "text"]


class OfferedTool(msgspec.Struct, frozen=True):
    name: str
    parameters: str  # a schema, as JSON text, whose integers may be too large for MessagePack
    strict: bool = False


class ReplyPlan(msgspec.Struct, frozen=True):
    format: ReplyFormat  # it has `calls` only if there are `tools`
    phase: Phase = "start"  # where the prompt leaves off
    is_continued: bool = False  # so even whitespace at the start is the message's own
    may_think: bool = True
    tools: tuple[OfferedTool, ...] = ()
    must_call: bool = False
    may_call_many: bool = True
