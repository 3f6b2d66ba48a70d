"""One step: schedule, run, settle."""

import time
from collections import Counter, defaultdict
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.engine.adapters.residency import Residency
from shoal.engine.decoding.drafting.governor import Governor
from shoal.engine.decoding.drafting.head_passes import HeadPasses
from shoal.engine.decoding.draws import Draws
from shoal.engine.decoding.tasks import (
    Await,
    Bid,
    Decode,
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
from shoal.engine.plan import StepPlan
from shoal.engine.runner import Runner
from shoal.engine.sampling.sampler import DEVICE_FAULTS
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Sequence, Ticket
from shoal.engine.scheduling.step import ScheduledStep
from shoal.engine.scheduling.step_costs import StepTimes

# How much KV a request may recompute because its own sequences take turns in the pool.
MAX_CROWDED_OUT_TOKENS = 2**18
_GRACE_S = 0.002  # that a step waits for work on other threads, so that quick work misses none
_IDLE_S = 0.01
_COUNTERS = (
    "served",
    "failed_drafts",
    *(f"{kind}_tokens" for kind in ("prompt", "cached", "generated", "drafted", "accepted")),
)


class Engine:
    """Runs jobs on one model. It is not thread-safe; `EngineLoop` is."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        governor: Governor | None = None,
        head: HeadPasses | None = None,
        adapters: Residency | None = None,
    ) -> None:
        self.scheduler, self.adapters = scheduler, adapters
        self.jobs: dict[str, Job] = {}
        self.times = StepTimes()
        self._runner = runner
        self._governor = governor
        self._head = head
        self._awaiting: dict[Sequence, Task] = {}
        self._decoding: dict[Sequence, tuple[Task, Decode]] = {}
        self._draws = Draws(runner.sampling_ops)
        self._proposals: list[tuple[Task, Propose]] = []
        self._bids: list[tuple[Task, Bid]] = []
        self._absent: dict[Future[None], Task] = {}
        self._newly_absent: list[Future[None]] = []
        self._unstarted: dict[Ticket, Job] = {}  # those that have not had a step, oldest first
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
        self.jobs[job.id] = self._unstarted[job.ticket] = job
        job.scheduler, job.emit = self.scheduler, self._events.append
        job.spawn = partial(self._spawn, job)
        if job.adapter is None:
            self._spawn(job, job.strategy(job))
        elif self.adapters:
            self.adapters.enqueue(job, job.adapter)
        else:
            self._fail(job, InvalidRequest("this engine takes no adapters"))

    def cancel(self, request_id: str) -> None:
        if job := self.jobs.get(request_id):
            self._close(job)

    def step(self) -> list[Event]:
        self._encode_images()
        self.times.begin_step()
        is_ahead = self._is_ahead
        if self._governor:
            self._governor.begin_step(self._draws.unread_tokens is not None)
        self._welcome_back()
        self._admit_adapted()
        self._serve_drafters()
        step = self.scheduler.schedule(patient=is_ahead or bool(self._absent))
        if self._absent and not step.chunks and not is_ahead:
            wait(self._absent, _IDLE_S, FIRST_COMPLETED)
        elif self.adapters and not step.chunks and not is_ahead:
            self.adapters.wait_for_reads(_IDLE_S)
        self._compute(step)
        self.times.end_step(step, self._steps_in_flight(step, is_ahead))
        if self._runner.asynchronous and self._events:
            self._runner.check()  # a device that has lost a peer goes on with garbage
        if self._governor:
            self._governor.end_step(step, is_ahead=self._draws.unread_tokens is not None)
        events = self._events[:]
        self._events.clear()
        self._counts["generated_tokens"] += sum(
            [len(event.token_ids) for event in events if isinstance(event, Delta)]
        )
        return events

    def stats(self) -> EngineStats:
        scheduler, now = self.scheduler, time.monotonic()
        oldest = next(iter(self._unstarted.values()), None)
        return EngineStats(
            total_blocks=scheduler.capacity.num_blocks,
            free_blocks=scheduler.cache.pool.num_free,
            running=scheduler.num_running_requests,
            waiting=len(self.jobs) - scheduler.num_running_requests,
            queued_blocks=scheduler.backlog(),
            longest_wait_s=now - oldest.created_at if oldest else 0.0,
            prompt_token_s=self.times.prompt_token_s,
            state_blocks=scheduler.capacity.state_blocks,
            keeps_kv=not scheduler.capacity.text_tokens,
            adapters=self.adapters.digests if self.adapters else (),
            steps=scheduler.num_steps,
            preemptions=scheduler.num_preemptions,
            encoded_images=scheduler.images.num_encoded,
            **self._counts,
            **scheduler.tiers.stats(),
        )

    def count_on_from(self, earlier: EngineStats) -> None:
        self._counts.update({name: getattr(earlier, name) for name in _COUNTERS})
        self.scheduler.num_steps = earlier.steps
        self.scheduler.num_preemptions = earlier.preemptions
        self.scheduler.images.num_encoded = earlier.encoded_images
        self.scheduler.tiers.count_on_from(earlier)

    @property
    def _is_ahead(self) -> bool:
        """Whether the next step is planned while an earlier one has yet to give its tokens."""
        return self._draws.unread_tokens is not None

    def _compute(self, step: ScheduledStep) -> None:
        logits = None
        if step.chunks:
            logits = self._runner.run(self._plan(step), self._draws.unread_tokens)
            self.scheduler.advance(step)
        self._read_draws()  # of the step before, if this one was planned without them
        if logits is not None:
            self._deliver(step, logits)
        self._serve_draws(may_plan_ahead=self._runner.asynchronous)

    def _plan(self, step: ScheduledStep) -> StepPlan:
        for chunk in step.chunks if self._unstarted else ():
            if job := self._unstarted.pop(chunk.sequence.ticket, None):
                job.queued_s = time.monotonic() - job.created_at
                self._counts["prompt_tokens"] += job.ticket.prompt_len
                self._counts["cached_tokens"] += job.ticket.cached_tokens or 0
        plan = step.plan()
        if self._head:
            self._head.before_step(step.chunks, plan, self._draws.unread_tokens)
        return self.adapters.with_slots(plan, step.chunks) if self.adapters else plan

    def _steps_in_flight(self, step: ScheduledStep, was_ahead: bool) -> int | None:
        """Only reading its tokens shows that a GPU has ended a step."""
        if not self._runner.asynchronous:
            return 0
        if self._draws.unread_tokens is None and any(chunk.num_scored for chunk in step.chunks):
            return 0
        return bool(step.chunks) if was_ahead else None

    def _deliver(self, step: ScheduledStep, logits: Tensor) -> None:
        """Hand each task its rows, and resume those that now have all that they asked for."""
        first, decoding, draws = 0, self._decoding, self._draws.asked
        touched: dict[Task, None] = {}
        for chunk in step.chunks:
            sequence, num_scored = chunk.sequence, chunk.num_scored
            if num_scored and (entry := decoding.pop(sequence, None)):
                owner, decode = entry
                row = Rows(logits, first)
                draws.append(
                    (owner, Draw(row, decode.pipeline, decode.uniform, row, decode.sequel))
                )
            elif num_scored and (task := self._awaiting.get(sequence)):
                task.awaited[sequence].append(Rows(logits, first, num_scored))
                touched[task] = None
                if chunk.end == len(sequence.token_ids):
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

    def _serve_draws(self, *, may_plan_ahead: bool) -> None:
        while self._draws.asked:
            self._draws.start()
            if may_plan_ahead and self._draws.plan_ahead():
                return
            self._read_draws()

    def _read_draws(self) -> None:
        for (task, _), answer in self._draws.read():
            if isinstance(answer, Exception):
                self._fail(task.job, answer)
            else:
                self._resume(task, answer)

    def _encode_images(self) -> None:
        for ticket, error in self.scheduler.images.encode_some():
            for job in [job for job in self.jobs.values() if job.ticket is ticket]:
                self._fail(job, error)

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

    def _admit_adapted(self) -> None:
        if self.adapters and self.adapters.has_work:
            for job, error in self.adapters.advance():
                if error:
                    self._fail(job, error)
                else:
                    self._spawn(job, job.strategy(job))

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
            if isinstance(effect, Decode):
                self._decoding[effect.sequence] = task, effect
            elif isinstance(effect, Draw | DrawEach):
                self._draws.asked.append((task, effect))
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

    def _fail(self, job: Job, error: Exception) -> None:
        if job.closed:
            return
        job.error = error
        if isinstance(error, ShoalError):
            self._events.append(Failure(job.id, error.code, str(error)))
        else:
            self._events.append(
                Failure(job.id, ShoalError.code, f"decoding failed: {error!r:.300}")
            )
        self._close(job)

    def _close(self, job: Job) -> None:
        job.closed = True
        for sequence in list(job.sequences):
            self._awaiting.pop(sequence, None)
            self._decoding.pop(sequence, None)
            job.remove(sequence)
        for work in [work for work, task in self._absent.items() if task.job is job]:
            work.cancel()
            del self._absent[work]
        self._counts["drafted_tokens"] += job.num_drafted
        self._counts["accepted_tokens"] += job.num_accepted
        self._counts["failed_drafts"] += job.num_failed_drafts
        if self.adapters and job.adapter:
            self.adapters.release(job, job.adapter)
        self._unstarted.pop(job.ticket, None)
        del self.jobs[job.id]
        del job.spawn  # a cycle, which would keep the job's tensors until a full collection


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
