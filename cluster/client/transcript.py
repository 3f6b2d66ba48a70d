"""What a stream has delivered: enough to resume it, and to make one reply of it."""

import time

from shoal.engine.errors import ShoalError
from shoal.protos import generation_pb2 as pb


class Transcript:
    def __init__(self, request: pb.GenerateRequest) -> None:
        self._request = request
        self._started = time.monotonic()
        self._choices: dict[int, pb.Choice] = {}
        self._texts: dict[int, list[str]] = {}
        self._last: pb.GenerateResponse | None = None

    @property
    def complete(self) -> bool:
        return self._last is not None and self._last.HasField("usage")

    def check_complete(self) -> None:
        if not self.complete:
            raise ShoalError("the server ended the stream before its last message")

    def add(self, reply: pb.GenerateResponse) -> None:
        self._last = reply
        for delta in reply.choices:
            choice = self._choices.setdefault(delta.index, pb.Choice())
            reasoning = choice.reasoning + delta.reasoning if delta.reasoning else ""
            choice.MergeFrom(delta)  # joins the lists, but replaces the strings
            if reasoning:
                choice.reasoning = reasoning
            self._texts.setdefault(delta.index, []).append(delta.text)

    def next_request(self, timeout_s: float | None) -> pb.GenerateRequest:
        """The original request or, once anything has arrived, one for the rest."""
        request = pb.GenerateRequest()
        request.CopyFrom(self._request)
        if timeout_s is not None:
            request.timeout_s = timeout_s
        if self._last is None:
            return request
        request.request_id = self._last.request_id
        request.options.seed = self._last.seed
        request.resume.system_fingerprint = self._last.system_fingerprint
        request.resume.elapsed_s = time.monotonic() - self._started
        for index in range(max(self._choices, default=-1) + 1):
            choice = self._choices.get(index, pb.Choice())
            request.resume.choices.add(
                token_ids=choice.token_ids,
                text_offset=choice.text_offset,
                finished=choice.finish_reason != pb.FINISH_REASON_UNSPECIFIED,
            )
        return request

    def whole(self) -> pb.GenerateResponse:
        """What `Generate` would have returned."""
        reply = pb.GenerateResponse()
        reply.CopyFrom(self._last or reply)
        del reply.choices[:]
        for index in sorted(self._choices):
            choice = reply.choices.add()
            choice.CopyFrom(self._choices[index])
            choice.text = "".join(self._texts[index])
            choice.ClearField("text_offset")
            del choice.tool_calls[:]
            for piece in self._choices[index].tool_calls:
                if piece.name:
                    choice.tool_calls.append(piece)
                else:
                    choice.tool_calls[-1].arguments += piece.arguments
        return reply
