"""The caller's end of a request in this process."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from shoal.engine.decoding.tasks import Job
from shoal.engine.errors import Cancelled, DeadlineExceeded, error_for
from shoal.engine.messages import Delta, Event, Failure, FinishReason, TokenLogprob


@dataclass(slots=True)
class Choice:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    logprobs: list[TokenLogprob] | None = None
    score: float | None = None  # a beam's
    reasoning: str = ""
    reasoning_tokens: int = 0
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI's messages have them

    @property
    def message(self) -> dict[str, Any]:
        """To add to the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text, **{k: v for k, v in extras.items() if v}}


@dataclass(slots=True)
class Result:
    """A finished request. `text` and the other properties are choice 0's."""

    prompt_ids: list[int]
    choices: list[Choice]
    seed: int | None
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprob | None] | None = None
    vector: bytes | None = None  # of a pooled prompt

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def logprobs(self) -> list[TokenLogprob] | None:
        return self.choices[0].logprobs

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.choices[0].message

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    def _add(self, delta: Delta) -> None:
        choice = self.choices[delta.choice]
        choice.text += delta.text
        choice.reasoning += delta.reasoning
        choice.reasoning_tokens = delta.reasoning_tokens
        for call in delta.tool_calls:
            if call.name is not None:
                function = {"name": call.name, "arguments": ""}
                choice.tool_calls.append({"id": call.id, "type": "function", "function": function})
            choice.tool_calls[-1]["function"]["arguments"] += call.arguments
        choice.token_ids += delta.token_ids
        if delta.logprobs is not None:
            choice.logprobs = choice.logprobs or []
            choice.logprobs += delta.logprobs
        choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
        choice.score = delta.score
        self.cached_tokens, self.vector = delta.cached_tokens, delta.vector
        self.prompt_logprobs = self.prompt_logprobs or delta.prompt_logprobs


class Handle:
    """Iterate over it for deltas, from any thread or event loop, or wait for `result()`.

    A cancelled request ends its iterators quietly, and its `result()` raises `Cancelled`.
    """

    def __init__(self, job: Job, result: Result, on_done: Callable[["Handle", bool], None]) -> None:
        self._job: Job | None = job
        self._result = result
        self._on_done = on_done  # told whether the engine may still be working on it
        self._deltas: list[Delta] = []
        self._num_open = len(result.choices)
        self._error: Exception | None = None
        self._changed = threading.Condition()
        self._wakers: list[Callable[[], object]] = []

    @property
    def done(self) -> bool:
        return not self._num_open

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end. After a `TimeoutError` the request is still running."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.done, timeout):
                raise DeadlineExceeded(f"the request has not finished after {timeout} s")
        if self._error is not None:
            raise self._error
        return self._result

    def cancel(self) -> None:
        self._end(Cancelled("the request was cancelled"), still_running=True)

    def __iter__(self) -> Iterator[Delta]:
        seen = 0
        while True:
            with self._changed:
                while not self._has_news(seen):
                    self._changed.wait()
            if not (deltas := self._deltas[seen:]):
                return self._raise_failure()
            seen += len(deltas)
            yield from deltas

    async def __aiter__(self) -> AsyncIterator[Delta]:
        seen = 0
        while deltas := await self._next_deltas(seen):
            seen += len(deltas)
            for delta in deltas:
                yield delta
        self._raise_failure()

    def __await__(self) -> Generator[Any, None, Result]:
        async def finish() -> Result:
            async for _ in self:
                pass
            return self.result()

        return finish().__await__()

    def _receive(self, event: Event) -> None:
        if isinstance(event, Failure):
            own = self._job.error if self._job else None  # a caller's own exception stays itself
            self._end(own or error_for(event.code, event.message), still_running=False)
            return
        with self._changed:
            if self.done:
                return
            self._deltas.append(event)
            self._result._add(event)
            if event.finish_reason and self._num_open == 1:
                self._end(None, still_running=False)
            else:
                self._num_open -= bool(event.finish_reason)
                self._wake()

    def _end(self, error: Exception | None, still_running: bool) -> None:
        with self._changed:
            if not self.done:
                self._error, self._num_open, self._job = error, 0, None
                self._on_done(self, still_running)
                self._wake()

    def _wake(self) -> None:
        self._changed.notify_all()
        wakers, self._wakers = self._wakers, []
        for wake in wakers:
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                wake()

    def _has_news(self, seen: int) -> bool:
        return self.done or seen < len(self._deltas)

    async def _next_deltas(self, seen: int) -> list[Delta]:
        loop, news = asyncio.get_running_loop(), asyncio.Event()
        with self._changed:
            if self._has_news(seen):
                return self._deltas[seen:]
            self._wakers.append(lambda: loop.call_soon_threadsafe(news.set))
        try:
            await news.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self._deltas[seen:]

    def _raise_failure(self) -> None:
        if self._error is not None and not isinstance(self._error, Cancelled):
            raise self._error
