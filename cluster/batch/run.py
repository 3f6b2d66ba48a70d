"""Sends a batch's open lines, a bounded number at a time, and records each final reply."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from shoal.cluster.batch.index import BatchIndex
from shoal.cluster.batch.lines import BatchLine
from shoal.cluster.batch.output import ResultStream
from shoal.cluster.batch.results import HttpReply, result_of, tag_of
from shoal.cluster.terminal import complain
from shoal.engine.errors import ShoalError, Unavailable

_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 10.0
_MOST_COMPLAINTS = 20
# These describe the server's state and not the request, so they are never a line's result.
_PASSING = {408, 429, 499, *range(502, 600)}
_TOO_LARGE = 413


class BatchTarget(Protocol):
    model: str  # its source, which is the same in process and on a server

    async def post(self, url: str, body: bytes) -> HttpReply:
        """Raises `Unavailable` if no reply came. Any other `ShoalError` ends the run."""

    async def check(self) -> None:
        """Raises a `ShoalError` if it is gone."""


@dataclass(frozen=True)
class SendingLimits:
    concurrency: int
    retry_s: float  # for which a line is tried again
    timeout_s: float  # of one try


class BatchRun:
    def __init__(
        self,
        target: BatchTarget,
        output: ResultStream,
        on_result: Callable[[], object],
        limits: SendingLimits,
    ) -> None:
        self._target, self._output, self._on_result = target, output, on_result
        self._limits = limits
        self._model_tag = tag_of(target.model)
        self._answered_at = 0.0
        self._given_up = 0  # lines, since the last answer
        self._complaints = 0

    async def run(self, index: BatchIndex) -> None:
        """Lines that got no final reply stay open. Raises a `ShoalError` if it cannot go on."""
        lines = index.pending()
        workers = [asyncio.create_task(self._work(lines)) for _ in range(self._limits.concurrency)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)

    async def _work(self, lines: Iterator[BatchLine]) -> None:
        for line in lines:
            try:
                reply = None if line.fault else await self._ask(line)
            except Unavailable as error:
                await self._leave_open(line, error)
                continue
            result = result_of(line, self._model_tag, reply)
            self._output.append(line.number, result)
            self._on_result()
            if result["error"]:
                self._complain(line, result["error"]["message"])

    async def _ask(self, line: BatchLine) -> HttpReply:
        """The final reply. Raises `Unavailable` once the time for retries has passed."""
        pause_s, failed_at = _FIRST_PAUSE_S, None
        while True:
            reply = await self._try(line)
            if _is_final(reply):
                self._answered_at, self._given_up = time.monotonic(), 0
                return reply
            failed_at = failed_at or time.monotonic()
            if reply.status == 429:  # a full queue that moves is no outage
                failed_at = max(failed_at, self._answered_at)
            if (left_s := failed_at + self._limits.retry_s - time.monotonic()) <= 0:
                raise Unavailable(reply.error["message"])
            wait_s = max(pause_s, reply.retry_after_s) * random.uniform(1, 1.5)
            await asyncio.sleep(min(wait_s, left_s))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _try(self, line: BatchLine) -> HttpReply:
        """No reply counts as a 503."""
        try:
            async with asyncio.timeout(self._limits.timeout_s):
                return await self._target.post(line.url, line.body.encode())
        except TimeoutError:
            cause = f"no reply came within {self._limits.timeout_s:g} s (--timeout)"
        except Unavailable as error:
            cause = str(error)
        return HttpReply(Unavailable.http_status, None, {"error": cause})

    async def _leave_open(self, line: BatchLine, cause: ShoalError) -> None:
        """A line that is never answered must not block the rest, but an outage ends the run."""
        self._given_up += 1
        if self._given_up > self._limits.concurrency:
            raise cause
        await self._target.check()
        self._complain(line, f"left for the next run: {cause}")

    def _complain(self, line: BatchLine, message: str) -> None:
        self._complaints += 1
        if self._complaints <= _MOST_COMPLAINTS:
            complain(f"line {line.number}: {message[:1000]}")
        elif self._complaints == _MOST_COMPLAINTS + 1:
            complain("more lines fail; their errors are in the results")


def _is_final(reply: HttpReply) -> bool:
    """What is not JSON comes from a proxy, which knows nothing of the request but its size."""
    is_from_server = isinstance(reply.body, dict) or reply.status == _TOO_LARGE
    return is_from_server and reply.status not in _PASSING
