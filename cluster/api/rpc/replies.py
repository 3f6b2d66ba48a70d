"""Writes chunks as gRPC replies."""

from collections.abc import Sequence

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from shoal.cluster.api.answer import Answer, AnswerPart, join_chunks
from shoal.cluster.api.rpc.options import signed
from shoal.engine.messages import TokenLogprob
from shoal.protos import generation_pb2 as pb

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "time": pb.FINISH_REASON_TIME,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


class ReplyWriter:
    def __init__(self, answer: Answer, request_id: str, *, streams: bool) -> None:
        self._answer = answer
        self._token_text = answer.prepared.listing.model.vocabulary.token_text
        self._request_id = request_id
        self._seed = signed(answer.prepared.options.seed or 0)
        self._streams = streams

    def __call__(self, chunks: list[AnswerPart]) -> pb.GenerateResponse:
        answer = self._answer
        reply = pb.GenerateResponse(
            request_id=self._request_id,
            seed=self._seed,
            model=answer.prepared.listing.name,
            system_fingerprint=answer.fingerprint or "",
        )
        for chunk in chunks if len(chunks) == 1 else join_chunks(chunks):
            self._fill(reply.choices.add(index=chunk.index, text=chunk.text), chunk)
        if answer.finished:
            for name in pb.Usage.DESCRIPTOR.fields_by_name:
                setattr(reply.usage, name, getattr(answer.usage, name))
        return reply

    def _fill(self, choice: pb.Choice, chunk: AnswerPart) -> None:
        choice.token_ids.extend(chunk.token_ids)
        if self._streams:
            choice.text_offset = chunk.text_offset
        if chunk.reasoning:
            choice.reasoning = chunk.reasoning
        for call in chunk.tool_calls:
            choice.tool_calls.add(
                index=call.index, id=call.id, name=call.name, arguments=call.arguments
            )
        if chunk.logprobs:
            self._add_logprobs(choice.logprobs, chunk.logprobs)
        if chunk.prompt_logprobs:
            self._add_logprobs(choice.prompt_logprobs, chunk.prompt_logprobs)
        if chunk.finish_reason is None:
            return
        choice.finish_reason = _FINISH_REASONS[chunk.finish_reason]
        if isinstance(chunk.stop_reason, str):
            choice.stop_string = chunk.stop_reason
        elif chunk.stop_reason is not None:
            choice.stop_token_id = chunk.stop_reason
        if chunk.score is not None:
            choice.score = chunk.score

    def _add_logprobs(
        self,
        field: "RepeatedCompositeFieldContainer[pb.TokenLogprob]",
        entries: Sequence[TokenLogprob | None],
    ) -> None:
        text = self._token_text
        for position, entry in enumerate(entries):
            if entry is None:  # only in a prompt
                token_id = self._answer.prepared.requests[0].prompt_ids[position]
                field.add(token_id=token_id, token=text(token_id))
                continue
            added = field.add(
                token_id=entry.token_id, logprob=entry.logprob, token=text(entry.token_id)
            )
            for token_id, logprob in entry.top:
                added.top_logprobs.add(token_id=token_id, logprob=logprob, token=text(token_id))
