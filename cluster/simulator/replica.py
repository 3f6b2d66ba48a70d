"""One simulated replica: the real scheduler and block pool, timed by a cost model."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass

from shoal.cluster.routing.reporter import Reporter
from shoal.cluster.simulator.cost import CostModel, Work
from shoal.cluster.simulator.traces import TraceRequest
from shoal.engine.inputs import BlockHash, Inputs
from shoal.engine.messages import EngineStats
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Sequence, Ticket
from shoal.engine.scheduling.share import ONE_SHARE, FairShare
from shoal.engine.scheduling.step import Chunk, ScheduledStep

# Blocks are taken at the end of a run of decode steps, so reports lag by at most this many tokens.
MAX_COAST_STEPS = 64


@dataclass(slots=True, eq=False)
class Flight:
    """A request of the trace, and what became of it."""

    number: int
    request: TraceRequest
    hashes: list[BlockHash]
    share: FairShare = ONE_SHARE
    placed_s: float = 0.0
    cached_tokens: int = 0
    first_token_s: float = 0.0
    finished_s: float = 0.0


class SimulatedReplica:
    """Keeps its own clock, which `run_until` brings up to the cluster's.

    While every request is decoding and none can finish or run out of blocks, the scheduler has
    nothing to decide. Such a run of steps is timed in closed form and settled as one.
    """

    def __init__(self, name: str, scheduler: Scheduler, cost: CostModel, ready_s: float) -> None:
        self.name = name
        self.ready_s = ready_s
        self.reporter = Reporter(name, self)
        self.scheduler = scheduler
        self._cost = cost
        self._now_s = 0.0  # the cluster's clock
        self._clock_s = ready_s  # when the work in progress began
        self._step: tuple[ScheduledStep, float] | None = None  # in progress, with its duration
        self._coast: tuple[int, int] | None = None  # its most steps, and the context before it
        self._inbox: deque[Flight] = deque()
        self._flights: dict[Sequence, Flight] = {}

    @property
    def num_requests(self) -> int:
        return len(self._inbox) + len(self._flights)

    @property
    def flights(self) -> list[Flight]:
        return [*self._inbox, *self._flights.values()]

    @property
    def num_waiting(self) -> int:
        return self.num_requests - self.scheduler.num_running_requests

    def submit(self, flight: Flight) -> None:
        self._inbox.append(flight)
        self.reporter.admit(str(flight.number))

    def run_until(self, now_s: float) -> None:
        """Finish all the work that ends by `now_s`. Every earlier request has been submitted."""
        self._now_s = now_s
        while self._step or self._coast or self._begin_work():
            if not (self._finish_step() if self._step else self._finish_coast()):
                return

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        queued_blocks = scheduler.backlog()
        for flight in self._inbox:
            queued_blocks += scheduler.capacity.blocks_for(flight.request.prompt_tokens)
        unstarted = (self._flights[s] for s in scheduler.waiting if s.ticket.cached_tokens is None)
        oldest = next(unstarted, self._inbox[0] if self._inbox else None)
        return EngineStats(
            total_blocks=scheduler.capacity.num_blocks,
            free_blocks=scheduler.cache.pool.num_free,
            running=scheduler.num_running_requests,
            waiting=self.num_waiting,
            queued_blocks=queued_blocks,
            longest_wait_s=max(self._now_s - oldest.placed_s, 0.0) if oldest else 0.0,
        )

    def cache_changes(self, full: bool = False) -> tuple[list[BlockHash], list[BlockHash]]:
        return self.scheduler.cache.pool.journal.take_changes(full)

    def _begin_work(self) -> bool:
        if not self._flights and self._inbox:
            self._clock_s = max(self._clock_s, self._inbox[0].placed_s)
        if not self.num_requests or self._clock_s >= self._now_s:
            return False
        while self._inbox and self._inbox[0].placed_s <= self._clock_s:
            self._enqueue(self._inbox.popleft())
        if (steps := self._steps_without_a_decision()) > 1:
            self._coast = steps, sum(sequence.num_computed for sequence in self._flights)
        else:
            step = self.scheduler.schedule()
            work = Work.of_step((chunk.start, chunk.end) for chunk in step.chunks)
            self._step = step, self._cost.seconds(work)
        return True

    def _enqueue(self, flight: Flight) -> None:
        request = flight.request
        ticket = Ticket(request.prompt_tokens, request.output_tokens, share=flight.share)
        # Its own number as every token makes each block unique, unless the trace has named it.
        inputs = Inputs([flight.number] * request.prompt_tokens)
        self._flights[self.scheduler.add(ticket, inputs, hashes=flight.hashes)] = flight

    def _steps_without_a_decision(self) -> int:
        scheduler, capacity = self.scheduler, self.scheduler.capacity
        count = len(self._flights)
        if scheduler.waiting or count > min(capacity.max_batch_tokens, capacity.max_scored_rows):
            return 0
        steps = min(MAX_COAST_STEPS, scheduler.cache.pool.num_free // count * capacity.block_size)
        for sequence in self._flights:
            ticket, length = sequence.ticket, len(sequence.token_ids)
            if sequence.num_computed < length - 1:
                return 0
            if (left := ticket.prompt_len + ticket.max_new_tokens - length) < steps:
                steps = left
            if length == ticket.prompt_len:  # its first token must be timed
                return 0
        return steps

    def _finish_step(self) -> bool:
        assert self._step
        step, seconds = self._step
        if self._clock_s + seconds > self._now_s:
            return False
        self._step = None
        self._settle(step, seconds)
        return True

    def _finish_coast(self) -> bool:
        assert self._coast
        steps, context_tokens = self._coast

        def seconds_for(count: int) -> float:
            return self._cost.seconds(Work.of_decoding(count, len(self._flights), context_tokens))

        if self._inbox:  # it ends with the step during which the newcomer arrives
            wait_s = self._inbox[0].placed_s - self._clock_s
            steps = bisect_left(range(steps), wait_s, lo=1, key=seconds_for)
        seconds = seconds_for(steps)
        if self._clock_s + seconds > self._now_s:
            return False
        self._coast = None
        scheduler, chunks = self.scheduler, []
        scheduler.num_steps += steps
        for sequence, flight in self._flights.items():
            sequence.token_ids += [flight.number] * (steps - 1)
            end, sequence.last_step = len(sequence.token_ids), scheduler.num_steps
            if end > sequence.writable_until:
                scheduler.cache.reserve(sequence, end)
            chunks.append(Chunk(sequence, end - steps, end, steps, False))
        self._settle(ScheduledStep(chunks, []), seconds)
        return True

    def _settle(self, step: ScheduledStep, seconds: float) -> None:
        self._clock_s += seconds
        self.scheduler.advance(step)
        for chunk in step.chunks:
            sequence, end, num_scored = chunk.sequence, chunk.end, chunk.num_scored
            if not num_scored:
                continue
            flight, ticket = self._flights[sequence], sequence.ticket
            sequence.token_ids.append(flight.number)
            if end == ticket.prompt_len:
                flight.first_token_s = self._clock_s + self._cost.request_s
                flight.cached_tokens = ticket.cached_tokens or 0
            if end + 1 == ticket.prompt_len + ticket.max_new_tokens:
                flight.finished_s = self._clock_s + self._cost.request_s
                self.scheduler.remove(sequence)
                del self._flights[sequence]
