"""What a gateway remembers of each request, which is all that another replica needs to go on."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from shoal.cluster.history import Stay
from shoal.cluster.transport.channel import Channel
from shoal.engine.errors import Cancelled, DeadlineExceeded, ShoalError
from shoal.engine.messages import ChoiceProgress, Delta, Request
from shoal.worker.loading.fingerprint import Fingerprint

# A reader is slow once this many tokens and alternatives await it, and it has been away a while.
MAX_UNREAD = 4096
SLOW_AFTER_S = 1.0
ABANDONED_AFTER_S = 300.0
_MOVES_REMEMBERED = 256


@dataclass(slots=True)
class _Received:
    token_ids: list[int] = field(default_factory=list)
    text_offset: int = 0
    started: bool = False
    finished: bool = False


class AttemptHolder(Protocol):
    """The connection to a replica."""

    id: str
    channel: Channel
    requests: dict[str, "TrackedRequest"]


@dataclass(slots=True, eq=False, kw_only=True)
class Attempt(Stay):
    id: str
    link: AttemptHolder
    accepted: bool = False

    @property
    def has_output(self) -> bool:
        return self.first_output_at is not None

    @property
    def awaits_kv(self) -> bool:
        return self.source_id is not None and self.fetched_at is None and not self.has_output


class TrackedRequest:
    """One request, from its admission to its end, across any number of attempts."""

    def __init__(self, request: Request, stream: "CallStream") -> None:
        self.request = request
        self.stream = stream
        self.attempt: Attempt | None = None
        self.attempts = 0
        self.validated = False
        self.suspicion = self.guilt = 0  # see `quarantine`
        self.is_suspect = False
        self.waiting_since = self._submitted_at = time.monotonic()
        # A client that lost its gateway brings its own progress.
        self._choices = [
            _Received(list(had.token_ids), had.text_offset, bool(had.token_ids), had.finished)
            for had in request.resume or [ChoiceProgress([])] * request.options.num_choices
        ]
        self._unfinished = sum(not choice.finished for choice in self._choices)
        self._cached_tokens: int | None = None
        self._resumed = False

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    @property
    def num_tokens(self) -> int:
        """Of its prompt and all of its choices so far."""
        return len(self.request.prompt_ids) + sum(len(each.token_ids) for each in self._choices)

    @property
    def keeps_work_if_moved(self) -> bool:
        """Beams start again, some processors see each step again, and encoders keep no KV."""
        request, options = self.request, self.request.options
        return not (options.is_stepwise or (options.num_beams or 1) > 1 or request.pooling)

    def as_it_stands(self) -> Request:
        if self._cached_tokens is None:  # it has had no output here
            return self.request
        resume = [ChoiceProgress(c.token_ids, c.text_offset, c.finished) for c in self._choices]
        return replace(self.request, resume=resume)

    def remainder(self, attempt_id: str) -> Request:
        """The request that produces what the reader still lacks."""
        self._resumed = self._cached_tokens is not None
        elapsed_s = self.request.elapsed_s + time.monotonic() - self._submitted_at
        return replace(self.as_it_stands(), id=attempt_id, elapsed_s=elapsed_s)

    def record(self, delta: Delta) -> None:
        """Note a delta, and make it read as if no attempt had come before its own."""
        choice = self._choices[delta.choice]
        if choice.finished or delta.position != len(choice.token_ids):
            raise ShoalError("a replica sent tokens out of order")
        delta.request_id = self.request.id
        if self._cached_tokens is None:
            self._cached_tokens = delta.cached_tokens
        elif self._resumed:
            delta.cached_tokens, delta.queued_s = self._cached_tokens, None
            if choice.started:
                delta.prompt_logprobs = None
        choice.started = True
        choice.token_ids += delta.token_ids
        choice.text_offset += len(delta.text)
        if delta.finish_reason is not None:
            choice.finished = True
            self._unfinished -= 1


class RequestQueue(Protocol):
    def enqueue(self, tracked: TrackedRequest) -> None: ...

    def drop(self, tracked: TrackedRequest) -> None: ...


class CallStream:
    """The `Stream` of one call. A slow reader's requests leave their replicas until it is back."""

    def __init__(
        self,
        requests: Sequence[Request],
        owner: RequestQueue,
        deadline: float | None,
        begun_by: Fingerprint | None,
    ) -> None:
        self.requests = [TrackedRequest(request, self) for request in requests]
        self.moves = 0
        self.history: deque[Stay] = deque(maxlen=len(requests) + _MOVES_REMEMBERED)
        self.fingerprint = begun_by  # of the replica that it was last sent to, with its adapter
        self._adapter = requests[0].adapter
        self.was_resumed = self._has_output = begun_by is not None
        self._owner = owner
        self._unvalidated = self._unfinished = sum(not j.finished for j in self.requests)
        self._deltas: list[Delta] = []
        self._unread = 0
        self._read_at = time.monotonic()
        self._parked: list[TrackedRequest] = []
        self._error: ShoalError | None = None
        self._loop = asyncio.get_running_loop()
        self._change: asyncio.Future[None] | None = None  # what the one reader awaits
        self._timers: dict[str, asyncio.TimerHandle] = {}
        if deadline is not None:
            late = DeadlineExceeded("the deadline passed before the answer was complete")
            self._fail_after("deadline", deadline - time.monotonic(), late)

    @property
    def has_begun(self) -> bool:
        return self._has_output or any(tracked.attempt for tracked in self.requests)

    def fingerprint_on(self, replica: Fingerprint | None) -> Fingerprint | None:
        return replica and replica.with_adapter(self._adapter)

    def suits(self, replica: Fingerprint | None) -> bool:
        """Whether a replica has the model that this stream was last on."""
        own, there = self.fingerprint, self.fingerprint_on(replica)
        return bool(own and there and own.model == there.model)

    def __aiter__(self) -> "CallStream":
        return self

    async def __anext__(self) -> list[Delta]:
        while not self._deltas:
            if self._error is not None:
                raise self._error
            if self._unfinished == 0:
                raise StopAsyncIteration
            await self._next_change()
        deltas, self._deltas, self._unread = self._deltas, [], 0
        self._read_at = time.monotonic()
        if self._parked:
            self._timers.pop("abandoned").cancel()
            parked, self._parked = self._parked, []
            for tracked in parked:
                self._owner.enqueue(tracked)
        return deltas

    def close(self) -> None:
        self.fail(Cancelled("the request was cancelled"))
        self._deltas = []

    async def wait_until_validated(self) -> None:
        while self._unvalidated:
            if self._error is not None:
                raise self._error
            await self._next_change()

    def validate(self, tracked: TrackedRequest) -> None:
        if not tracked.validated:
            tracked.validated = True
            self._unvalidated -= 1
            self._wake_reader()

    def push(self, tracked: TrackedRequest, delta: Delta) -> None:
        self._deltas.append(delta)
        self._has_output = True
        self._unread += len(delta.token_ids) or 1
        if delta.logprobs:
            self._unread += len(delta.logprobs) * len(delta.logprobs[0].top)
        if tracked.finished:
            self._unfinished -= 1
        self._wake_reader()

    @property
    def reader_is_slow(self) -> bool:
        return self._unread > MAX_UNREAD and time.monotonic() - self._read_at > SLOW_AFTER_S

    def park(self, tracked: TrackedRequest) -> None:
        """Hold a request that has left its replica, until the next read."""
        if not self._parked:
            gone = Cancelled(f"the client read nothing for {ABANDONED_AFTER_S:.0f} s")
            self._fail_after("abandoned", ABANDONED_AFTER_S, gone)
        self._parked.append(tracked)

    def fail(self, error: ShoalError) -> None:
        """End every request. The reader gets what has arrived, then the first such error."""
        for timer in self._timers.values():
            timer.cancel()
        if self._unfinished and self._error is None:
            self._error = error
        batch, self.requests, self._parked = self.requests, [], []
        for tracked in batch:
            self._owner.drop(tracked)
        self._wake_reader()

    def _fail_after(self, name: str, delay_s: float, error: ShoalError) -> None:
        self._timers[name] = self._loop.call_later(delay_s, self.fail, error)

    def _next_change(self) -> asyncio.Future[None]:
        self._change = self._loop.create_future()
        return self._change

    def _wake_reader(self) -> None:
        if self._change is not None and not self._change.done():
            self._change.set_result(None)
