"""The answer to one call, as it arrives: the backend's deltas become chunks for either front."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self, TypeVar

import msgspec

from shoal.cluster.api.held import HeldLogprobs, packed
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.quotas import Quotas
from shoal.cluster.api.telemetry.metrics import Metrics
from shoal.cluster.api.telemetry.record import Record
from shoal.cluster.backend import Stream
from shoal.engine.messages import (
    ChoiceProgress,
    Delta,
    FinishReason,
    TokenLogprob,
    ToolCallDelta,
    joined_calls,
)

T = TypeVar("T")

# Each is about a millisecond of work.
_INLINE_LOGPROBS = 1024
_INLINE_ECHOED_TOKENS = 512
_INLINE_CHUNKS = 4096
_JOINED_AFTER = 64  # chunks for each choice; a chunk takes ten times the memory of its token


class AnswerPart(msgspec.Struct):
    """New output of one choice, or all of it."""

    index: int  # counts through the choices of every prompt
    token_ids: list[int]
    text: str
    text_offset: int  # code points of text so far
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob | None] | None
    score: float | None
    text_starts: list[int] | None
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = []
    vector: bytes | None = None


@dataclass(slots=True)
class _Reading:
    text_offset: int
    reasoning_tokens: int = 0
    last_token_at: float | None = None


class Answer:
    """Iterate for the chunks of each step. Leaving the `with` block cancels what still runs."""

    def __init__(
        self,
        prepared: Prepared,
        stream: Stream | None,
        record: Record,
        metrics: Metrics,
        quotas: Quotas,
        held: HeldLogprobs,
    ) -> None:
        self.prepared = prepared
        self._stream = stream
        self._record = record
        self._metrics = metrics
        self._quotas = quotas
        self._held, self._num_held = held, 0
        self._share = prepared.requests[0].share.name
        num_choices = prepared.options.num_choices
        self._first_index = {r.id: i * num_choices for i, r in enumerate(prepared.requests)}
        self._unheard = set(self._first_index)
        sent = prepared.sent or [ChoiceProgress([])] * (num_choices * len(self._unheard))
        self._choices = [_Reading(progress.text_offset) for progress in sent]
        self._unfinished = sum(not progress.finished for progress in sent)
        widths = (prepared.options.logprobs, prepared.options.prompt_logprobs)
        self._logprob_width = max((1 + w for w in widths if w is not None), default=0)
        self._unechoed: dict[int, int] = {}  # the length of each choice's prompt
        self.usage = record.usage
        self.usage.prompt_tokens = sum(len(request.prompt_ids) for request in prepared.requests)
        self.usage.completion_tokens = sum(len(progress.token_ids) for progress in sent)

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    @property
    def fingerprint(self) -> str | None:
        known = self._stream.fingerprint if self._stream else self.prepared.call.begun_by
        return None if known is None else str(known)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.add(self._share, -self._num_held)
        self._quotas.close(self._record.caller.tenant, self.prepared.num_sequences)
        if self._stream is not None:
            self._record.moves = self._stream.moves
            self._stream.close()
            self._record.stays = self._stream.history

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[AnswerPart]:
        if self._stream is None or self.finished:
            raise StopAsyncIteration
        deltas = await anext(self._stream)
        now = time.monotonic()
        return [self._chunk(delta, now) for delta in deltas]

    async def collect(self) -> list[AnswerPart]:
        """One whole chunk for each choice."""
        parts: list[AnswerPart] = []
        recent: list[AnswerPart] = []
        generated = 0
        async for chunks in self:
            if self._logprob_width:
                generated += sum(map(self._pack, chunks))
                self._held.check(self._share, generated)
            recent += chunks
            if len(recent) > _JOINED_AFTER * len(self._choices):
                parts, recent = parts + join_chunks(recent), []
        parts += recent
        if len(parts) > _INLINE_CHUNKS:
            return await asyncio.to_thread(join_chunks, parts)
        return join_chunks(parts)

    def expect_echo(self) -> None:
        """Say that the writer will put the prompt before each choice."""
        requests, num_choices = self.prepared.requests, self.prepared.options.num_choices
        self._unechoed = {
            index: len(requests[index // num_choices].prompt_ids)
            for index in range(len(self._choices))
        }

    async def write(self, writer: Callable[[list[AnswerPart]], T], chunks: list[AnswerPart]) -> T:
        """Call a front's writer, on a thread if it would hold up other streams."""
        if self._unechoed:
            echoed = sum(self._unechoed.pop(chunk.index, 0) for chunk in chunks)
            if echoed > _INLINE_ECHOED_TOKENS:
                return await asyncio.to_thread(writer, chunks)
        if self._logprob_width:
            rows = sum(len(c.token_ids) + len(c.prompt_logprobs or ()) for c in chunks)
            if rows * self._logprob_width > _INLINE_LOGPROBS:
                return await asyncio.to_thread(writer, chunks)
        return writer(chunks)

    def _pack(self, chunk: AnswerPart) -> int:
        """Returns how many log-probabilities of generated tokens it has."""
        own, of_prompt = chunk.logprobs or [], chunk.prompt_logprobs or []
        generated = sum(1 + len(entry.top) for entry in own)
        count = generated + sum(1 + len(entry.top) for entry in of_prompt if entry)
        self._num_held += count
        self._held.add(self._share, count)
        chunk.logprobs = [packed(entry) for entry in own] or None
        chunk.prompt_logprobs = [entry and packed(entry) for entry in of_prompt] or None
        return generated

    def _chunk(self, delta: Delta, now: float) -> AnswerPart:
        index = self._first_index[delta.request_id] + delta.choice
        choice = self._choices[index]
        self._measure(delta, choice, now)
        choice.text_offset += len(delta.text)
        self.usage.reasoning_tokens += delta.reasoning_tokens - choice.reasoning_tokens
        choice.reasoning_tokens = delta.reasoning_tokens
        chunk = AnswerPart(
            index,
            delta.token_ids,
            delta.text,
            choice.text_offset,
            delta.finish_reason,
            delta.stop_reason,
            delta.logprobs,
            delta.prompt_logprobs,
            delta.score,
            delta.text_starts,
            delta.reasoning,
            delta.tool_calls,
            delta.vector,
        )
        if chunk.finish_reason is not None:
            self._unfinished -= 1
            self._record.finish_reasons.add(chunk.finish_reason)
        return chunk

    def _measure(self, delta: Delta, choice: _Reading, now: float) -> None:
        metrics, record = self._metrics, self._record
        if delta.request_id in self._unheard:
            self._unheard.remove(delta.request_id)
            self.usage.cached_tokens += delta.cached_tokens
            metrics.cached_tokens.inc(delta.cached_tokens)
            if delta.queued_s is not None:
                metrics.queue_time.observe(delta.queued_s)
            if record.first_token_s is None:
                record.first_token_s = now - record.started
                metrics.time_to_first_token.observe(record.first_token_s)
        if count := len(delta.token_ids):
            self.usage.completion_tokens += count
            self._quotas.spend(record.caller.tenant, count)
            metrics.note_tokens(count, choice.last_token_at and now - choice.last_token_at)
            choice.last_token_at = now


def join_chunks(chunks: Iterable[AnswerPart]) -> list[AnswerPart]:
    """One chunk for each choice, in order of index."""
    by_index: dict[int, list[AnswerPart]] = {}
    for chunk in chunks:
        by_index.setdefault(chunk.index, []).append(chunk)
    return [_joined(by_index[index]) for index in sorted(by_index)]


def _joined(parts: list[AnswerPart]) -> AnswerPart:
    if len(parts) == 1:
        return parts[0]
    return msgspec.structs.replace(
        parts[-1],
        token_ids=[token for part in parts for token in part.token_ids],
        text="".join(part.text for part in parts),
        logprobs=[entry for part in parts for entry in part.logprobs or ()] or None,
        text_starts=[start for part in parts for start in part.text_starts or ()] or None,
        prompt_logprobs=next((p.prompt_logprobs for p in parts if p.prompt_logprobs), None),
        reasoning="".join(part.reasoning for part in parts),
        tool_calls=joined_calls(piece for part in parts for piece in part.tool_calls),
    )
