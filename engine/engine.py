"""One step: schedule, run, settle."""

import time
from collections import Counter, defaultdict
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.engine.decoding.drafting.governor import Governor
from shoal.engine.decoding.drafting.head_passes import HeadPasses
from shoal.engine.decoding.tasks import (
    Await,
    Bid,
    Draw,
    DrawEach,
    Job,
    Propose,
    Rows,
    Score,
    Steps,
    Task,
)
from shoal.engine.errors import InvalidRequest, ShoalError
from shoal.engine.messages import Delta, EngineStats, Event, Failure
from shoal.engine.runner import Runner
from shoal.engine.sampling.sampler import DEVICE_FAULTS, Drawing, start_drawing
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Sequence
from shoal.engine.scheduling.step import ScheduledStep

# How much KV a request may recompute because its own sequences take turns in the pool.
MAX_CROWDED_OUT_TOKENS = 2**18
_GRACE_S = 0.002  # that a step waits for work on other threads, so that quick work misses none
_IDLE_S = 0.01

_AskedDraws = tuple[Task, Draw | DrawEach]


class Engine:
    """Runs jobs on one model. It is not thread-safe; `EngineLoop` is."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        governor: Governor | None = None,
        head: HeadPasses | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.jobs: dict[str, Job] = {}
        self._runner = runner
        self._governor = governor
        self._head = head
        self._awaiting: dict[Sequence, Task] = {}
        self._draws: list[_AskedDraws] = []
        self._proposals: list[tuple[Task, Propose]] = []
        self._bids: list[tuple[Task, Bid]] = []
        self._absent: dict[Future[None], Task] = {}
        self._newly_absent: list[Future[None]] = []
        self._unread: tuple[list[_AskedDraws], Drawing] | None = None  # still on the device
        self._events: list[Event] = []
        self._counts: Counter[str] = Counter()

    @property
    def busy(self) -> bool:
        return bool(self.jobs or self._events)

    @property
    def open_ids(self) -> set[str]:
        """The requests whose last event `step` has not returned yet."""
        return {*self.jobs, *(event.request_id for event in self._events)}

    def add(self, job: Job) -> None:
        if job.id in self.jobs:
            raise InvalidRequest(f"request id {job.id!r} is already in use")
        self.jobs[job.id] = job
        job.scheduler, job.emit, job.spawn = self.scheduler, self._emit, partial(self._spawn, job)
        self._spawn(job, job.strategy(job))

    def cancel(self, request_id: str) -> None:
        if job := self.jobs.get(request_id):
            self._close(job)

    def step(self) -> list[Event]:
        if self._governor:
            self._governor.begin_step(is_ahead=self._unread is not None)
        self._welcome_back()
        self._serve_drafters()
        step = self.scheduler.schedule(patient=self._unread is not None or bool(self._absent))
        if self._absent and not step.chunks and self._unread is None:
            wait(self._absent, _IDLE_S, FIRST_COMPLETED)
        logits = self._run(step)
        self._read_draws()  # of the step before, if this one was planned without them
        if logits is not None:
            self._deliver(step, logits)
        self._serve_draws()
        if self._runner.asynchronous and self._events:
            self._runner.check()  # a device that has lost a peer goes on with garbage
        if self._governor:
            self._governor.end_step(step, is_ahead=self._unread is not None)
        events, self._events = self._events, []
        return events

    def stats(self) -> EngineStats:
        scheduler, now = self.scheduler, time.monotonic()
        oldest = next((job for job in self.jobs.values() if job.queued_s is None), None)
        return EngineStats(
            total_blocks=scheduler.capacity.num_blocks,
            free_blocks=scheduler.cache.pool.num_free,
            running=scheduler.num_running_requests,
            waiting=len(self.jobs) - scheduler.num_running_requests,
            queued_blocks=scheduler.backlog(),
            longest_wait_s=now - oldest.created_at if oldest else 0.0,
            state_blocks=scheduler.capacity.state_blocks,
            steps=scheduler.num_steps,
            preemptions=scheduler.num_preemptions,
            **self._counts,
        )

    def _run(self, step: ScheduledStep) -> Tensor | None:
        if not step.chunks:
            return None
        now = time.monotonic()
        for chunk in step.chunks:
            task = self._awaiting.get(chunk.sequence)
            if task and task.job.queued_s is None:
                task.job.queued_s = now - task.job.created_at
                self._counts["prompt_tokens"] += task.job.ticket.prompt_len
                self._counts["cached_tokens"] += task.job.ticket.cached_tokens or 0
        plan, last_sampled = step.plan(), self._unread[1].tokens if self._unread else None
        if self._head:
            self._head.before_step(step.chunks, plan, last_sampled)
        logits = self._runner.run(plan, last_sampled)
        self.scheduler.advance(step)
        return logits

    def _deliver(self, step: ScheduledStep, logits: Tensor) -> None:
        """Hand each task its rows, and resume those that now have all that they asked for."""
        first = 0
        touched: dict[Task, None] = {}
        for chunk in step.chunks:
            sequence, num_scored = chunk.sequence, chunk.num_scored
            if num_scored and (task := self._awaiting.get(sequence)):
                task.awaited[sequence].append(Rows(logits, first, num_scored))
                touched[task] = None
                if not sequence.wants_step:
                    del self._awaiting[sequence]
                    task.num_missing -= 1
            first += num_scored
        for task in touched:
            if task.job.ticket.crowded_out_tokens > MAX_CROWDED_OUT_TOKENS:
                self._fail(task.job, _crowded_out())
            elif task.num_missing:
                for parts in task.awaited.values():  # the next step reuses the logits' memory
                    if parts and parts[-1].logits is logits:
                        parts[-1] = Rows(parts[-1].tensor().clone(), 0, parts[-1].length)
            else:
                self._resume(task, [_joined(parts) for parts in task.awaited.values()])

    def _serve_draws(self) -> None:
        while self._draws:
            asked, self._draws = self._draws, []
            draws = [draw for _, effect in asked for draw in _draws_of(effect)]
            self._unread = asked, start_drawing(draws, self._runner.sampling_ops)
            if self._runner.asynchronous and all(draw.continues is not None for draw in draws):
                for index, draw in enumerate(draws):
                    for sequence in draw.continues or ():
                        sequence.extend_tentatively([-1 - index])
                return
            self._read_draws()

    def _read_draws(self) -> None:
        if self._unread is None:
            return
        (asked, drawing), self._unread = self._unread, None
        picks = iter(drawing.wait())
        for task, effect in asked:
            if isinstance(effect, DrawEach):
                self._resume(task, [next(picks) for _ in effect.draws])
            elif isinstance(pick := next(picks), Exception):
                self._fail(task.job, pick)
            else:
                self._resume(task, pick)

    def _welcome_back(self) -> None:
        if self._newly_absent:
            wait(self._newly_absent, _GRACE_S)
            self._newly_absent = []
        for work in [work for work in self._absent if work.done()]:
            task = self._absent.pop(work)
            if isinstance(error := work.exception(), Exception):
                self._fail(task.job, error)
            else:
                self._resume(task, None)

    def _serve_drafters(self) -> None:
        """Drafts that requests ask for come first, so that bids get only the room that is left."""
        while self._proposals or self._bids:
            (self._serve_proposals if self._proposals else self._serve_bids)()

    def _serve_bids(self) -> None:
        assert self._governor is not None
        asked, self._bids = [(task, bid) for task, bid in self._bids if not task.job.closed], []
        counts = self._governor.grant([bid for _, bid in asked])
        for (task, _), count in zip(asked, counts, strict=True):
            self._resume(task, count)

    def _serve_proposals(self) -> None:
        asked, self._proposals = self._proposals, []
        by_server = defaultdict(list)
        for task, (serve, proposal) in asked:
            if not task.job.closed:
                by_server[serve].append((task, proposal))
        for serve, group in by_server.items():
            answers = serve([proposal for _, proposal in group])
            for (task, _), answer in zip(group, answers, strict=True):
                self._resume(task, answer)

    def _spawn(self, job: Job, steps: Steps[None]) -> None:
        job.num_tasks += 1
        self._resume(Task(job, steps), None)

    def _resume(self, task: Task, answer: Any) -> None:
        job = task.job
        if job.closed:
            return
        try:
            effect = task.steps.send(answer)
        except StopIteration:
            job.num_tasks -= 1
            if not job.num_tasks and not job.closed:
                self._counts["served"] += 1
                self._close(job)
        except DEVICE_FAULTS:
            raise
        except Exception as error:
            self._fail(job, error)
        else:
            if job.closed:  # a task that this one spawned has failed
                return
            if isinstance(effect, Draw | DrawEach):
                self._draws.append((task, effect))
            elif isinstance(effect, Score):
                task.awaited = {sequence: [] for sequence in effect.sequences}
                task.num_missing = len(task.awaited)
                self._awaiting.update(dict.fromkeys(effect.sequences, task))
            elif isinstance(effect, Await):
                self._absent[effect.work] = task
                self._newly_absent.append(effect.work)
            elif isinstance(effect, Bid):
                self._bids.append((task, effect))
            else:
                self._proposals.append((task, effect))

    def _emit(self, event: Event) -> None:
        self._events.append(event)
        if isinstance(event, Delta):
            self._counts["generated_tokens"] += len(event.token_ids)

    def _fail(self, job: Job, error: Exception) -> None:
        if job.closed:
            return
        job.error = error
        if isinstance(error, ShoalError):
            self._emit(Failure(job.id, error.code, str(error)))
        else:
            self._emit(Failure(job.id, ShoalError.code, f"decoding failed: {error!r:.300}"))
        self._close(job)

    def _close(self, job: Job) -> None:
        job.closed = True
        for sequence in list(job.sequences):
            self._awaiting.pop(sequence, None)
            job.remove(sequence)
        for work in [work for work, task in self._absent.items() if task.job is job]:
            work.cancel()
            del self._absent[work]
        self._counts["drafted_tokens"] += job.num_drafted
        self._counts["accepted_tokens"] += job.num_accepted
        self._counts["failed_drafts"] += job.num_failed_drafts
        del self.jobs[job.id]
        del job.spawn  # a cycle, which would keep the job's tensors until a full collection


def _draws_of(effect: Draw | DrawEach) -> list[Draw]:
    return effect.draws if isinstance(effect, DrawEach) else [effect]


def _joined(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    logits = torch.cat([part.tensor() for part in parts])
    return Rows(logits, 0, len(logits))


def _crowded_out() -> InvalidRequest:
    return InvalidRequest(
        "this request's sequences must advance together and do not fit the block pool together; "
        "ask for fewer beams, prompts or tokens"
    )
