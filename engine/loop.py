"""Runs an engine on a thread of its own, behind a thread-safe interface."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import torch
from msgspec.structs import replace

from shoal.engine.cache.journal import CacheChanges
from shoal.engine.decoding.jobs import JobFactory
from shoal.engine.decoding.tasks import Job
from shoal.engine.engine import Engine
from shoal.engine.errors import InvalidRequest, ShoalError, Unavailable
from shoal.engine.messages import EngineStats, Event, Failure, Request
from shoal.engine.tiers.desk import PageDesk
from shoal.engine.tiers.tiers import Tiers

T = TypeVar("T")
logger = logging.getLogger(__name__)

_LOOK_S = 0.002  # between two looks at whether any pages are still urgent


class _Call(NamedTuple):
    work: Callable[[], Any]
    outcome: Future[Any]


class EngineLoop:
    """`on_events` is called on the loop's thread, once for each step that has output."""

    def __init__(
        self,
        engine: Engine,
        factory: JobFactory,
        on_events: Callable[[list[Event]], None],
        tiers: Tiers | None = None,
    ) -> None:
        self._tiers = tiers
        self.pages = tiers.desk if tiers else None
        if self.pages:
            self.pages.between_steps = self.between_steps
        self.factory = factory
        self.capacity = engine.scheduler.capacity
        self.adapters = engine.adapters  # for use `between_steps`
        self.error: BaseException | None = None
        self._engine = engine
        self._on_events = on_events
        self._changed = threading.Condition()
        self._inbox: deque[Job | _Call] = deque()
        self._uncounted: list[Job] = []  # submitted since `_stats` was taken
        self._stats = engine.stats()
        self._step_started_at: float | None = None
        self._stopped: str | None = None
        self._thread = threading.Thread(target=self._run, name="shoal-engine", daemon=True)
        self._thread.start()

    def prepare(self, request: Request) -> Job:
        """Validate a request and compile what it needs, in the caller's thread."""
        return self.factory.prepare(request)

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._stopped:
                raise Unavailable(self._stopped)
            self._inbox.append(job)
            self._uncounted.append(job)
            self._changed.notify()

    def cancel(self, request_id: str) -> None:
        """Stop a request after the current step. It gets no last event."""
        self.between_steps(lambda: self._engine.cancel(request_id))

    def between_steps(self, work: Callable[[], T]) -> Future[T]:
        """Call `work` on the engine's thread, in order with `submit`.

        A `ShoalError` is its caller's alone. `Unavailable`, or any other error, ends the engine.
        """
        call = _Call(work, Future())
        call.outcome.set_running_or_notify_cancel()
        with self._changed:
            if self._stopped:
                call.outcome.set_exception(Unavailable(self._stopped))
            else:
                self._inbox.append(call)
                self._changed.notify()
        return call.outcome

    def stats(self) -> EngineStats:
        with self._changed:
            stats, jobs = self._stats, list(self._uncounted)
        if not jobs:
            return stats
        lengths = [job.ticket.prompt_len for job in jobs]
        return replace(
            stats,
            waiting=stats.waiting + len(jobs),
            queued_blocks=stats.queued_blocks + sum(map(self.capacity.blocks_for, lengths)),
            longest_wait_s=max(stats.longest_wait_s, time.monotonic() - jobs[0].created_at),
        )

    def cache_changes(self, full: bool = False) -> CacheChanges:
        return self._engine.scheduler.cache.pool.journal.take_changes(full)

    @property
    def busy_for_s(self) -> float:
        """The age of the step that is running, or 0."""
        started_at = self._step_started_at
        return 0.0 if started_at is None else time.monotonic() - started_at

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def save_kv(self) -> None:
        """Before `stop`: give the disk tier a few seconds for what it has yet to write."""
        if self._tiers and not self.is_current_thread:
            self._tiers.close()

    def stop(self) -> None:
        """End after the current step, and fail whatever is still open."""
        with self._changed:
            self._stopped = self._stopped or "the engine was closed"
            self._changed.notify()

    def join(self, timeout_s: float | None) -> None:
        if not self.is_current_thread:
            self._thread.join(timeout_s)

    def _run(self) -> None:
        try:
            with torch.inference_mode():
                step_s = 0.0
                while self._wait_for_work():
                    if self.pages and self.pages.num_urgent:
                        self._give_way(self.pages, step_s)
                    began = time.monotonic()
                    self._step()
                    step_s = time.monotonic() - began
        except BaseException as error:
            with self._changed:
                if not self._stopped:
                    logger.exception("The engine failed")
                    self.error = error
                    self._stopped = f"the engine failed: {error!s:.300}"
        self._step_started_at = None
        self._engine.scheduler.images.close()
        for item in self._inbox:
            if isinstance(item, _Call):
                item.outcome.set_exception(Unavailable(str(self._stopped)))
        open_ids = {*self._engine.open_ids, *(job.id for job in self._uncounted)}
        if open_ids:
            self._on_events([Failure(i, Unavailable.code, str(self._stopped)) for i in open_ids])

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._inbox or self._engine.busy)
            return not self._stopped

    def _give_way(self, pages: PageDesk, limit_s: float) -> None:
        """A step can make more KV than one visit takes out, so let urgent pages have several."""
        self._step_started_at = time.monotonic()  # a visit can hang on a rank, as a step can
        until = self._step_started_at + limit_s
        while pages.num_urgent and time.monotonic() < until and not self._stopped:
            with self._changed:
                self._changed.wait_for(lambda: self._inbox, _LOOK_S)
            while self._inbox:
                if not isinstance(call := self._inbox[0], _Call):
                    return
                self._inbox.popleft()
                _make(call)

    def _step(self) -> None:
        self._step_started_at = time.monotonic()
        refusals: list[Event] = []
        num_jobs = 0
        for _ in range(len(self._inbox)):
            if isinstance(item := self._inbox.popleft(), _Call):
                _make(item)
                continue
            num_jobs += 1
            try:
                self._engine.add(item)
            except InvalidRequest as error:
                refusals.append(Failure(item.id, error.code, str(error)))
        events = refusals + self._engine.step()
        stats = self._engine.stats()
        with self._changed:
            self._stats = stats
            del self._uncounted[:num_jobs]
        self._step_started_at = None
        if events:
            self._on_events(events)


def _make(call: _Call) -> None:
    try:
        call.outcome.set_result(call.work())
    except BaseException as error:
        call.outcome.set_exception(error)
        if isinstance(error, Unavailable) or not isinstance(error, ShoalError):
            raise
