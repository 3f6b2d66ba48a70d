"""Sends a workload to a target and sums up what came back."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from shoal.cluster.bench.targets import Dialect, Target, TimedReply
from shoal.cluster.bench.workloads import WARM_UP, BenchRequest
from shoal.cluster.latency import Latency
from shoal.engine.errors import InvalidRequest, ShoalError


@dataclass(frozen=True)
class Objectives:
    """What a request must keep to, for it to count as good."""

    first_token_s: float | None = None
    gap_s: float | None = None  # each of its gaps

    def are_met_by(self, reply: TimedReply) -> bool:
        longest_gap_s = max((b - a for a, b in pairwise(reply.chunk_times)), default=0)
        limits = (reply.chunk_times[0], self.first_token_s), (longest_gap_s, self.gap_s)
        return all(limit is None or seconds <= limit for seconds, limit in limits)


@dataclass(frozen=True)
class Goodput:
    objectives: Objectives
    share: float  # of all requests, failed ones too
    requests_per_s: float
    output_tokens_per_s: float


@dataclass(frozen=True)
class BenchSummary:
    requests: int
    failed: int
    cut_short: int  # answers with fewer tokens than were asked for
    seconds: float
    requests_per_s: float
    output_tokens: int
    output_tokens_per_s: float
    prompt_tokens: int
    cached_tokens: int
    first_token_ms: Latency | None
    gap_ms: Latency | None  # between one chunk of a stream and the next
    request_ms: Latency | None
    errors: dict[str, int]  # the commonest, with their counts
    goodput: Goodput | None


@dataclass(frozen=True)
class Run:
    seconds: float
    # Chunk times count from when the request was due.
    answered: list[tuple[BenchRequest, TimedReply]]
    errors: list[str]

    @property
    def first_tokens_s(self) -> list[float]:
        return [reply.chunk_times[0] for _, reply in self.answered]

    @property
    def gaps_s(self) -> list[float]:
        return [b - a for _, reply in self.answered for a, b in pairwise(reply.chunk_times)]

    def summary(self, objectives: Objectives | None = None) -> BenchSummary:
        replies = [reply for _, reply in self.answered]
        output_tokens = sum(reply.output_tokens for reply in replies)
        return BenchSummary(
            requests=len(replies) + len(self.errors),
            failed=len(self.errors),
            cut_short=sum(reply.output_tokens < job.output_tokens for job, reply in self.answered),
            seconds=round(self.seconds, 3),
            requests_per_s=round(len(replies) / self.seconds, 3),
            output_tokens=output_tokens,
            output_tokens_per_s=round(output_tokens / self.seconds, 1),
            prompt_tokens=sum(reply.prompt_tokens for reply in replies),
            cached_tokens=sum(reply.cached_tokens for reply in replies),
            first_token_ms=Latency.if_any(self.first_tokens_s),
            gap_ms=Latency.if_any(self.gaps_s),
            request_ms=Latency.if_any(reply.chunk_times[-1] for reply in replies),
            errors=dict(Counter(self.errors).most_common(5)),
            goodput=self._goodput(objectives) if objectives else None,
        )

    def _goodput(self, objectives: Objectives) -> Goodput:
        good = [reply for _, reply in self.answered if objectives.are_met_by(reply)]
        return Goodput(
            objectives,
            share=round(len(good) / (len(self.answered) + len(self.errors)), 4),
            requests_per_s=round(len(good) / self.seconds, 3),
            output_tokens_per_s=round(sum(each.output_tokens for each in good) / self.seconds, 1),
        )


async def warm_up(target: Target) -> Dialect:
    """Find the most exact dialect that the server takes, and get its first-call costs paid."""
    refusals = []
    for dialect in target.dialects:
        try:
            await target.send(
                BenchRequest([dialect.token_ids[0], dialect.token_ids[-1]], 2), dialect
            )
        except InvalidRequest as error:
            refusals.append(error)
            continue
        await run_jobs(target, dialect, WARM_UP.jobs(dialect.token_ids), WARM_UP.concurrency)
        return dialect
    raise refusals[0]


async def run_jobs(
    target: Target,
    dialect: Dialect,
    jobs: Sequence[BenchRequest],
    concurrency: int | None = None,
    on_done: Callable[[int], object] = lambda calls: None,
) -> Run:
    """A job with a start time is timed from then, so waiting to be sent counts against it."""
    answered, errors = [], []
    slots = asyncio.Semaphore(concurrency or len(jobs))
    began = time.perf_counter()

    async def send(job: BenchRequest) -> BenchRequest | None:
        """Returns the next turn of its conversation, if it has one."""
        due = began + job.start_s if job.start_s else time.perf_counter()
        try:
            reply = await target.send(job, dialect)
        except ShoalError as error:
            errors.extend([str(error)] * (1 + job.later_turns))  # its conversation ends here
            on_done(1 + job.later_turns)
            return None
        on_done(1)
        answered.append((job, replace(reply, chunk_times=[t - due for t in reply.chunk_times])))
        return job.follow(reply.prompt_tokens) if job.follow else None

    async def converse(job: BenchRequest | None) -> None:
        while job:
            job = await send(job)
        slots.release()

    async with asyncio.TaskGroup() as tasks:
        for job in jobs:
            if (early_s := began + job.start_s - time.perf_counter()) > 0:
                await asyncio.sleep(early_s)
            await slots.acquire()
            tasks.create_task(converse(job))
    return Run(time.perf_counter() - began, answered, errors)
