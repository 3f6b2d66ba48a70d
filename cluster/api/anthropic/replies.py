"""Writes an answer as Anthropic's message, whole or as server-sent events."""

from pydantic_core import from_json

from shoal.cluster.api.agents.packing import pack_reasoning
from shoal.cluster.api.agents.reply import BlockReply, ReplyBlock
from shoal.cluster.api.anthropic.bodies import MessagesBody
from shoal.cluster.api.anthropic.dialect import error_detail
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.telemetry.record import Record
from shoal.engine.errors import ShoalError
from shoal.engine.parsing import Json

# The type of each kind of block's delta, and its field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, body: MessagesBody, prepared: Prepared, record: Record) -> None:
        super().__init__(prepared, record, streams=body.stream)
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"

    def whole(self) -> Json:
        return {
            "id": f"msg_{self._record.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._prepared.listing.name,
            "content": list(map(self._content, self._blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def _begin(self) -> None:
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        self._emit("message_start", message=self.whole() | {"usage": usage})

    def _open(self, block: ReplyBlock) -> None:
        self._emit("content_block_start", index=block.index, content_block=self._content(block))

    def _grow(self, block: ReplyBlock, piece: str) -> None:
        if not (block.kind == "reasoning" and self._omits_thinking):
            self._emit_delta(block, *_DELTAS[block.kind], piece)

    def _close(self, block: ReplyBlock) -> None:
        if block.kind == "reasoning":
            self._emit_delta(block, "signature_delta", "signature", self._signature(block))
        self._emit("content_block_stop", index=block.index)

    def _end(self) -> None:
        self._emit("message_delta", delta=self._ending(), usage=self._usage())
        self._emit("message_stop")

    def _ping(self) -> None:
        self._emit("ping")

    def _fail(self, error: ShoalError) -> None:
        self._emit("error", error=error_detail(error))

    def _emit_delta(self, block: ReplyBlock, kind: str, field: str, text: str) -> None:
        self._emit("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def _content(self, block: ReplyBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            arguments = _as_object(block.text)
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        shown = "" if self._omits_thinking else block.text
        return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}

    def _signature(self, block: ReplyBlock) -> str:
        """Clients send back only signed thinking. If it is not shown, the signature carries it."""
        if block.status == "in_progress":
            return ""
        return pack_reasoning(block.text if self._omits_thinking else "")

    def _ending(self) -> Json:
        reason: str | None = None
        sequence = None
        if self._finish_reason == "length" and self._filled_context():
            reason = "model_context_window_exceeded"
        elif self._is_cut:
            reason = "max_tokens"
        elif self._finish_reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(self._stop_reason, str):
            reason, sequence = "stop_sequence", self._stop_reason
        elif self._finish_reason is not None:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _filled_context(self) -> bool:
        usage, room = self._record.usage, self._prepared.listing.backend.max_model_len
        return usage.total_tokens == room and usage.completion_tokens < self._max_tokens

    def _usage(self) -> Json:
        """Clients add the three counts of input up."""
        usage = self._record.usage
        return {
            "input_tokens": len(self._prepared.requests[0].prompt_ids) - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _as_object(arguments: str) -> Json:
    """Of a call that was cut short, the values that are whole, as the SDK reads a stream."""
    try:
        value = from_json(arguments or "{}", allow_partial=True, allow_inf_nan=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}
