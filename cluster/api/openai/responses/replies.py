"""Writes an answer as a response object, whole or as server-sent events."""

import itertools
import time
from contextlib import suppress

from shoal.cluster.api.agents.packing import pack_reasoning
from shoal.cluster.api.agents.reply import BlockReply, ReplyBlock
from shoal.cluster.api.openai.replies import event
from shoal.cluster.api.openai.responses.bodies import ResponsesBody
from shoal.cluster.api.openai.responses.dialect import RESPONSES
from shoal.cluster.api.openai.responses.free_text import FreeTextReader
from shoal.cluster.api.openai.responses.tools import SEARCH, Toolbox
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.telemetry.record import Record
from shoal.engine.chat.tool_choice import MODES
from shoal.engine.errors import InvalidRequest, ShoalError
from shoal.engine.parsing import Json, json_object

# For each kind of item: how its events are named, and the field that holds its whole text.
_TEXT_EVENTS = {
    "reasoning": ("response.reasoning_text", "text"),
    "text": ("response.output_text", "text"),
    "function": ("response.function_call_arguments", "arguments"),
    "custom": ("response.custom_tool_call_input", "input"),
}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseReply(BlockReply):
    def __init__(
        self, body: ResponsesBody, toolbox: Toolbox, prepared: Prepared, record: Record
    ) -> None:
        super().__init__(prepared, record, streams=body.stream)
        self._toolbox = toolbox
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._free_texts: dict[int, FreeTextReader] = {}  # by block
        self._numbers = itertools.count()
        self._head = _head(record) | {"model": prepared.listing.name} | _echo(body, prepared)

    def whole(self) -> Json:
        is_over = self._finish_reason is not None
        return self._head | {
            "status": "incomplete" if self._is_cut else "completed" if is_over else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "error": None,
            "output": list(map(self._item, self._blocks)),
            "usage": self._usage() if is_over else None,
        }

    def _begin(self) -> None:
        self._emit("response.created", response=self.whole())
        self._emit("response.in_progress", response=self.whole())

    def _open(self, block: ReplyBlock) -> None:
        if self._kind(block) == "custom":
            self._free_texts[block.index] = FreeTextReader()
        item = self._item(block)
        if block.kind != "call":
            item["content"] = []
        self._emit("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            self._emit("response.content_part.added", **self._place(block), part=_part(block))

    def _grow(self, block: ReplyBlock, piece: str) -> None:
        reader = self._free_texts.get(block.index)
        self._emit_delta(block, reader.feed(piece) if reader else piece)

    def _close(self, block: ReplyBlock) -> None:
        text = block.text
        if reader := self._free_texts.get(block.index):
            self._emit_delta(block, reader.finish(is_cut=block.status == "incomplete"))
            text = "".join(reader.pieces)
        if (kind := self._kind(block)) in _TEXT_EVENTS:
            self._emit_text(block, "done", {_TEXT_EVENTS[kind][1]: text})
        if block.kind != "call":
            self._emit("response.content_part.done", **self._place(block), part=_part(block))
        self._emit("response.output_item.done", output_index=block.index, item=self._item(block))

    def _end(self) -> None:
        response = self.whole()
        self._emit(f"response.{response['status']}", response=response)

    def _ping(self) -> None:
        """An event, because Codex's idle timer does not see comments."""
        brief: Json = self.whole() | {"tools": [], "instructions": None, "text": None}
        self._emit("response.in_progress", response=brief)

    def _fail(self, error: ShoalError) -> None:
        """The SDK raises on the first event's `error`, and Codex reads the second."""
        detail = RESPONSES.error_body(error)["error"]
        flat = {name: detail[name] for name in ("code", "message", "param")}
        self._emit("error", **flat, error=detail)
        code = _FAILURE_CODES.get(error.http_status, "server_error")
        failure = {"status": "failed", "error": {"code": code, "message": detail["message"]}}
        self._emit("response.failed", response=self.whole() | failure)

    def _emit(self, kind: str, /, **fields: object) -> None:
        super()._emit(kind, sequence_number=next(self._numbers), **fields)

    def _emit_delta(self, block: ReplyBlock, text: str) -> None:
        if text and self._kind(block) in _TEXT_EVENTS:
            self._emit_text(block, "delta", {"delta": text})

    def _emit_text(self, block: ReplyBlock, stage: str, fields: Json) -> None:
        if block.kind == "text":
            fields["logprobs"] = []
        self._emit(f"{_TEXT_EVENTS[self._kind(block)][0]}.{stage}", **self._place(block), **fields)

    def _kind(self, block: ReplyBlock) -> str:
        return self._toolbox.identify(block.name).type if block.kind == "call" else block.kind

    def _item_id(self, block: ReplyBlock) -> str:
        prefixes = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc"}
        return f"{prefixes.get(self._kind(block), 'tsc')}_{block.id}"

    def _place(self, block: ReplyBlock) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: ReplyBlock) -> Json:
        item: Json = {"id": self._item_id(block), "status": block.status}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | self._call_fields(block)
        item["content"] = [_part(block)]
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        if self._packs_reasoning and block.status != "in_progress":
            item["encrypted_content"] = pack_reasoning(block.text)
        return item | {"type": "reasoning", "summary": []}

    def _call_fields(self, block: ReplyBlock) -> Json:
        tool = self._toolbox.identify(block.name)
        if tool.type == SEARCH:
            arguments: object = block.text
            with suppress(InvalidRequest):
                arguments = json_object(block.text or "{}", "arguments")
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        names = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if reader := self._free_texts.get(block.index):
            return names | {"type": "custom_tool_call", "input": "".join(reader.pieces)}
        return names | {"type": "function_call", "arguments": block.text}

    def _usage(self) -> Json:
        usage = self._record.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }


def refusal_as_event(error: ShoalError, record: Record) -> bytes:
    """A whole stream, for a request that never started."""
    failure = {"status": "failed", "output": [], **RESPONSES.error_body(error)}
    fields = {"type": "response.failed", "sequence_number": 0, "response": _head(record) | failure}
    return b"event: response.failed\n" + event(fields)


def _part(block: ReplyBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _head(record: Record) -> Json:
    return {"id": f"resp_{record.request_id}", "object": "response", "created_at": int(time.time())}


def _echo(body: ResponsesBody, prepared: Prepared) -> Json:
    """A response repeats its request's settings. Of the tools, it has those that were offered."""
    choice, options = body.tool_choice, prepared.options
    tools = [tool for tool in body.tools if not tool.is_hosted]
    return {
        "instructions": body.instructions,
        "tools": [tool.model_dump(exclude_unset=True) for tool in tools],
        "tool_choice": choice.type
        if choice.type in MODES
        else choice.model_dump(exclude_unset=True),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
        "reasoning": body.reasoning.model_dump(),
        "max_output_tokens": body.max_output_tokens,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "metadata": body.metadata or {},
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
    }
