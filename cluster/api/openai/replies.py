"""Writes chunks as OpenAI's completion and chat objects, whole or as server-sent events."""

import time
from abc import ABC, abstractmethod
from itertools import repeat
from typing import ClassVar

import msgspec

from shoal.cluster.api.answer import Answer, AnswerPart
from shoal.cluster.api.limits import PromptTooLong
from shoal.cluster.api.openai.bodies import ChatBody, CompletionBody, GeneratingBody
from shoal.cluster.api.openai.logprobs import LogprobWriter
from shoal.cluster.api.openai.offsets import Offsets, PlacedToken, spell_out, starts_in
from shoal.cluster.api.prompts import added_tokens
from shoal.engine.errors import Overloaded, ShoalError, Unauthenticated
from shoal.engine.messages import ToolCallDelta
from shoal.engine.parsing import Json

DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.Encoder().encode
# OpenAI's client raises for a field that it does not declare and that a reply leaves out.
_CHOICE_NULLS = dict.fromkeys(("stop_reason", "token_ids"))
_PROMPT_NULLS = dict.fromkeys(("prompt_logprobs", "prompt_token_ids"))
_MESSAGE_NULLS = dict.fromkeys(("refusal", "reasoning", "reasoning_content"))
_REPLY_NULLS = dict.fromkeys(("service_tier", "kv_transfer_params"))
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ERROR_CODES = {
    PromptTooLong: "context_length_exceeded",
    Unauthenticated: "invalid_api_key",
    Overloaded: "rate_limit_exceeded",
}


def event(data: Json) -> bytes:
    # Some clients split lines wherever Unicode allows it, and JSON leaves these three bare.
    text = _encode(data)
    if not text.isascii():
        for character in "\x85\u2028\u2029":
            text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % text


def error_body(error: ShoalError) -> Json:
    status, message = error.http_status, str(error)
    field = message.partition(": ")[0]  # messages start with the field at fault, if there is one
    param = field if status < 500 and field.replace(".", "_").isidentifier() else None
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = _ERROR_CODES.get(type(error), error.code.lower())
    if (status, param) == (404, "model"):
        code = "model_not_found"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Reply(ABC):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: GeneratingBody, answer: Answer, request_id: str) -> None:
        self._body = body
        self._answer = answer
        self._prepared = answer.prepared
        self._vocabulary = answer.prepared.listing.model.vocabulary
        self._logprobs = LogprobWriter(self._vocabulary, as_ids=body.return_tokens_as_token_ids)
        self._wants_logprobs = self._prepared.options.logprobs is not None
        self._started: set[int] = set()
        self._names = {
            "id": self.ID_PREFIX + request_id,
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": self._prepared.listing.name,
        }

    @property
    def _head(self) -> Json:
        return self._names | {"system_fingerprint": self._answer.fingerprint}

    def whole(self, chunks: list[AnswerPart]) -> bytes:
        reply = self._head | {"choices": list(map(self._whole_choice, chunks))}
        extras = self._whole_extras(chunks) | _REPLY_NULLS
        return _encode(reply | extras | {"usage": self._usage_body()})

    def events(self, chunks: list[AnswerPart]) -> bytes:
        head, wishes = self._head, self._body.stream_options
        if wishes.include_usage:
            head = head | {"usage": self._usage_body() if wishes.continuous_usage_stats else None}
        return b"".join(
            [event(head | fields) for chunk in chunks for fields in self._event_fields(chunk)]
        )

    def last_events(self) -> bytes:
        if not self._body.stream_options.include_usage:
            return DONE
        return event(self._head | {"choices": [], "usage": self._usage_body()}) + DONE

    @abstractmethod
    def _whole_choice(self, chunk: AnswerPart) -> Json: ...

    @abstractmethod
    def _event_fields(self, chunk: AnswerPart) -> list[Json]: ...

    def _whole_extras(self, chunks: list[AnswerPart]) -> Json:
        return {}

    def _choice(self, chunk: AnswerPart, fields: Json) -> Json:
        """Add what both kinds of choice have."""
        reason = chunk.finish_reason
        choice = {"index": chunk.index, **fields, "finish_reason": reason, **_CHOICE_NULLS}
        if reason is not None:
            choice["finish_reason"] = "length" if reason == "time" else reason
            choice["stop_reason"] = chunk.stop_reason
            if chunk.score is not None:
                choice["score"] = chunk.score
            if self._prepared.options.samples:  # unseeded prompts of a list get one each
                choice["seed"] = self._prepared.requests[self._prompt_number(chunk)].options.seed
        if self._body.return_token_ids:
            choice["token_ids"] = chunk.token_ids
        return choice

    def _is_first(self, chunk: AnswerPart) -> bool:
        first = chunk.index not in self._started
        self._started.add(chunk.index)
        return first

    def _prompt_number(self, chunk: AnswerPart) -> int:
        return chunk.index // self._prepared.options.num_choices

    def _prompt_extras(self, chunk: AnswerPart) -> Json:
        extras: Json = dict(_PROMPT_NULLS)
        if self._body.return_token_ids:
            request = self._prepared.requests[self._prompt_number(chunk)]
            extras["prompt_token_ids"] = request.prompt_ids
        if chunk.prompt_logprobs and self._body.prompt_logprobs is not None:
            extras["prompt_logprobs"] = self._logprobs.for_prompt(chunk.prompt_logprobs)
        return extras

    def _usage_body(self) -> Json:
        usage = self._answer.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


class CompletionReply(Reply):
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, body: GeneratingBody, answer: Answer, request_id: str) -> None:
        super().__init__(body, answer, request_id)
        self._echoes = isinstance(body, CompletionBody) and body.echo
        self._offsets: dict[int, Offsets] = {}

    def _event_fields(self, chunk: AnswerPart) -> list[Json]:
        return [{"choices": [self._whole_choice(chunk)]}]

    def _whole_choice(self, chunk: AnswerPart) -> Json:
        first = self._is_first(chunk)
        echo, echoed = self._echo(chunk) if first and self._echoes else ("", [])
        fields: Json = {"text": echo + chunk.text, "logprobs": None}
        if self._wants_logprobs:
            if first:
                self._offsets[chunk.index] = Offsets(len(echo))
            placed = echoed + self._offsets[chunk.index].place(chunk)
            fields["logprobs"] = self._logprobs.for_completion(placed)
        extras = self._prompt_extras(chunk) if first else {"prompt_token_ids": None}
        return self._choice(chunk, fields | extras)

    def _echo(self, chunk: AnswerPart) -> tuple[str, list[PlacedToken]]:
        call, number = self._prepared.call, self._prompt_number(chunk)
        prompt, ids = call.prompts[number], self._prepared.requests[number].prompt_ids
        if not isinstance(prompt, str) or call.kept_tokens is not None:
            head, tail = added_tokens(call, prompt, self._vocabulary, len(ids))
            prompt, starts = spell_out(self._vocabulary, ids[head : len(ids) - tail])
            starts = [0] * head + starts + [len(prompt)] * tail
        elif self._wants_logprobs:
            starts = starts_in(self._vocabulary, prompt, ids, call.add_special_tokens is not False)
        if not self._wants_logprobs:
            return prompt, []
        return prompt, list(map(PlacedToken, ids, chunk.prompt_logprobs or repeat(None), starts))


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: GeneratingBody, answer: Answer, request_id: str) -> None:
        super().__init__(body, answer, request_id)
        assert isinstance(body, ChatBody)
        self._echoed, self._shows_reasoning = body.echoed, body.include_reasoning

    def _whole_choice(self, chunk: AnswerPart) -> Json:
        content = self._echoed + chunk.text or (None if chunk.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, **_MESSAGE_NULLS}
        message |= self._markup(chunk)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._choice(chunk, {"message": message, "logprobs": self._choice_logprobs(chunk)})

    def _whole_extras(self, chunks: list[AnswerPart]) -> Json:
        return self._prompt_extras(chunks[0])

    def _event_fields(self, chunk: AnswerPart) -> list[Json]:
        delta = self._markup(chunk)
        if chunk.text:
            delta["content"] = chunk.text
        choice = self._choice(chunk, {"delta": delta, "logprobs": self._choice_logprobs(chunk)})
        events: list[Json] = []
        if self._is_first(chunk):
            role = {"role": "assistant", "content": self._echoed}
            opening = {"index": chunk.index, "delta": role, "logprobs": None, "finish_reason": None}
            opening |= _CHOICE_NULLS
            if self._body.return_token_ids:
                opening["token_ids"] = []
            events.append({"choices": [opening], **self._prompt_extras(chunk)})
        if delta or chunk.finish_reason or self._wants_logprobs or self._body.return_token_ids:
            events.append({"choices": [choice]})
        return events

    def _choice_logprobs(self, chunk: AnswerPart) -> Json | None:
        return self._logprobs.for_chat(chunk.logprobs or ()) if self._wants_logprobs else None

    def _markup(self, chunk: AnswerPart) -> Json:
        fields: Json = {}
        if chunk.reasoning and self._shows_reasoning:  # clients are split between the two names
            fields["reasoning"] = fields["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            fields["tool_calls"] = list(map(_tool_call, chunk.tool_calls))
        return fields


def _tool_call(call: ToolCallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
