"""Cuts an answer into blocks of reasoning, text and calls, which a dialect then writes."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from shoal.cluster.api.answer import AnswerPart
from shoal.cluster.api.openai.replies import event
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.telemetry.record import Record
from shoal.engine.errors import ShoalError
from shoal.engine.messages import FinishReason, ToolCallDelta
from shoal.engine.parsing import Json

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class ReplyBlock:
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockReply(ABC):
    """A whole reply is built by the same steps as a streamed one, so the two cannot differ."""

    def __init__(self, prepared: Prepared, record: Record, *, streams: bool) -> None:
        self.streams = streams
        self._prepared = prepared
        self._record = record
        self._blocks: list[ReplyBlock] = []
        self._finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None
        self._has_begun = False
        self._events: list[bytes] = []

    def take(self, parts: list[AnswerPart]) -> bytes:
        """Returns the events that these make, if it streams."""
        self._begin_once()
        for part in parts:
            calls = part.tool_calls
            while calls and calls[0].name is None:  # text in the same part came after this call
                self._add_call(calls[0])
                calls = calls[1:]
            self._add_text("reasoning", part.reasoning)
            self._add_text("text", part.text)
            for piece in calls:
                self._add_call(piece)
            if part.finish_reason is not None:
                self._finish_reason, self._stop_reason = part.finish_reason, part.stop_reason
                self._close_last(is_cut=self._is_cut)
                self._end()
        return self._flush()

    def ping(self) -> bytes:
        self._begin_once()
        if self._finish_reason is None:
            self._ping()
        return self._flush()

    def fail(self, error: ShoalError) -> bytes:
        self._begin_once()
        self._fail(error)
        return self._flush()

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open(self, block: ReplyBlock) -> None: ...

    @abstractmethod
    def _grow(self, block: ReplyBlock, piece: str) -> None: ...

    @abstractmethod
    def _close(self, block: ReplyBlock) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...

    @abstractmethod
    def _ping(self) -> None: ...

    @abstractmethod
    def _fail(self, error: ShoalError) -> None: ...

    @property
    def _is_cut(self) -> bool:
        return self._finish_reason in ("length", "time")

    def _emit(self, kind: str, /, **fields: object) -> None:
        if self.streams:
            self._events.append(b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields})))

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _begin_once(self) -> None:
        """As late as may be, since the first tokens tell how much of the prompt was cached."""
        if not self._has_begun:
            self._has_begun = True
            self._begin()

    def _add_text(self, kind: BlockKind, text: str) -> None:
        if text and not (self._blocks and self._blocks[-1].kind == kind):
            self._start(ReplyBlock(kind, len(self._blocks)))
        self._append(text)

    def _add_call(self, piece: ToolCallDelta) -> None:
        if piece.name is not None:
            self._start(ReplyBlock("call", len(self._blocks), piece.id or "", piece.name))
        self._append(piece.arguments)

    def _start(self, block: ReplyBlock) -> None:
        self._close_last(is_cut=False)
        self._blocks.append(block)
        self._open(block)

    def _append(self, piece: str) -> None:
        if piece:
            self._blocks[-1].pieces.append(piece)
            self._grow(self._blocks[-1], piece)

    def _close_last(self, *, is_cut: bool) -> None:
        if self._blocks:
            self._blocks[-1].status = "incomplete" if is_cut else "completed"
            self._close(self._blocks[-1])
