"""One simulated replica: the real scheduler and block pool, timed by a cost model."""

import math
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass, replace
from operator import attrgetter

from shoal.cluster.routing.reporter import Reporter
from shoal.cluster.simulator.cost import CostModel
from shoal.cluster.simulator.tiers import Delivery, SimulatedTiers
from shoal.cluster.simulator.traces import TraceRequest
from shoal.engine.cache.journal import CacheChanges
from shoal.engine.inputs import BlockHash, Inputs
from shoal.engine.messages import EngineStats
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Sequence, Ticket
from shoal.engine.scheduling.share import ONE_SHARE, FairShare
from shoal.engine.scheduling.step import Chunk, ScheduledStep
from shoal.engine.scheduling.step_costs import Work

# Blocks are taken at the end of a run of decode steps, so reports lag by at most this many tokens.
MAX_COAST_STEPS = 64


@dataclass(slots=True, eq=False)
class Flight:
    """A request of the trace, and what became of it."""

    number: int  # negative for the copy of a prompt that a prefill replica gets
    request: TraceRequest
    hashes: list[BlockHash]
    share: FairShare = ONE_SHARE
    placed_s: float = 0.0
    cached_tokens: int | None = None  # where it first ran
    first_token_s: float = 0.0
    finished_s: float = 0.0
    generated_tokens: int = 0  # before it last moved
    moved_s: float = -math.inf
    delivery: Delivery | None = None  # that it waits for

    @property
    def length(self) -> int:
        return self.request.prompt_tokens + self.generated_tokens

    @property
    def due_s(self) -> float:
        """When its replica's engine gets it."""
        return self.delivery.arrives_s if self.delivery else self.placed_s


class SimulatedReplica:
    """Keeps its own clock, which `run_until` brings up to the cluster's.

    While every request is decoding and none can finish or run out of blocks, the scheduler has
    nothing to decide. Such a run of steps is timed in closed form and settled as one.
    """

    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        tiers: SimulatedTiers,
        cost: CostModel,
        ready_s: float,
    ) -> None:
        self.name = name
        self.ready_s = ready_s
        self.reporter = Reporter(name, self)
        self.scheduler, self.tiers = scheduler, tiers
        self._cost = cost
        self._now_s = 0.0  # the cluster's clock
        self._clock_s = ready_s  # when the work in progress began
        self._step: tuple[ScheduledStep, float] | None = None  # in progress, with its duration
        self._coast: tuple[int, int] | None = None  # its most steps, and the context before it
        self._copied_s = 0.0  # when the copies from host memory so far will have ended
        self._prompt_s = self._prompt_tokens = 0.0
        self._inbox: list[Flight] = []  # by `due_s`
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

    @property
    def is_receiving(self) -> bool:
        """Whether the KV of a request that has moved here is still on its way."""
        return any(flight.delivery and flight.moved_s > 0 for flight in self._inbox)

    def progress(self) -> dict[Flight, int]:
        """How many tokens each of the engine's requests has generated, the newest first."""
        tokens = {}
        for sequence, flight in self._flights.items():
            tokens[flight] = len(sequence.token_ids) - flight.request.prompt_tokens
        return dict(sorted(tokens.items(), key=lambda item: -item[0].placed_s))

    def submit(self, flight: Flight, source: "SimulatedReplica | None", now_s: float) -> None:
        flight.placed_s = now_s
        self._expect(
            flight, self.tiers.order(self._usable(flight), source.tiers if source else None, now_s)
        )
        self.reporter.admit(str(flight.number))

    def await_prefill(self, flight: Flight, now_s: float) -> None:
        flight.placed_s = now_s
        self._expect(flight, Delivery([], math.inf))
        self.reporter.admit(str(flight.number))

    def take_prefilled(self, flight: Flight, prompt: Flight, source: "SimulatedReplica") -> None:
        """KV travels chunk by chunk, so on a fast link only the last one is waited for."""
        self._inbox.remove(flight)
        flight.hashes, flight.cached_tokens = prompt.hashes, prompt.cached_tokens
        hashes, cost = self._usable(flight), self._cost
        whole = self.tiers.order(hashes, source.tiers, flight.placed_s)
        last_chunk = min(flight.length, self.scheduler.capacity.max_batch_tokens)
        arrives_s = prompt.finished_s + last_chunk * cost.peer_token_s
        if whole:
            self._expect(flight, Delivery(whole.hashes, max(whole.arrives_s, arrives_s)))
        else:
            self._expect(flight, Delivery([], arrives_s))

    def give_up(self, flight: Flight) -> None:
        """Take a request off now. Its KV stays cached, for another replica to fetch."""
        if self._coast:
            self._end_coast_early()
        [sequence] = [sequence for sequence, each in self._flights.items() if each is flight]
        if self._step:
            step, seconds = self._step
            chunks = [chunk for chunk in step.chunks if chunk.sequence is not sequence]
            self._step = replace(step, chunks=chunks), seconds
        self._remove(sequence)
        flight.generated_tokens = len(sequence.token_ids) - flight.request.prompt_tokens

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
            queued_blocks += scheduler.capacity.blocks_for(flight.length)
            queued_blocks -= len(flight.delivery.hashes) if flight.delivery else 0
        unstarted = (self._flights[s] for s in scheduler.waiting if s.ticket.cached_tokens is None)
        oldest = next(unstarted, self._inbox[0] if self._inbox else None)
        return EngineStats(
            total_blocks=scheduler.capacity.num_blocks,
            free_blocks=scheduler.cache.pool.num_free,
            running=scheduler.num_running_requests,
            waiting=self.num_waiting,
            queued_blocks=queued_blocks,
            longest_wait_s=max(self._now_s - oldest.placed_s, 0.0) if oldest else 0.0,
            prompt_token_s=self._prompt_s / max(self._prompt_tokens, 1),
            fetched_tokens=self.tiers.fetched_tokens,
            fetch_seconds=self.tiers.fetch_seconds,
        )

    def cache_changes(self, full: bool = False) -> CacheChanges:
        return self.scheduler.cache.pool.journal.take_changes(full)

    def _usable(self, flight: Flight) -> list[BlockHash]:
        return flight.hashes[: (flight.length - 1) // self.scheduler.capacity.block_size]

    def _expect(self, flight: Flight, delivery: Delivery | None) -> None:
        flight.delivery = delivery
        insort(self._inbox, flight, key=attrgetter("due_s"))

    def _begin_work(self) -> bool:
        if not self._flights and self._inbox:
            self._clock_s = max(self._clock_s, min(self._inbox[0].due_s, self._now_s))
        if not self.num_requests or self._clock_s >= self._now_s:
            return False
        while self._inbox and self._inbox[0].due_s <= self._clock_s:
            self._enqueue(self._inbox.pop(0))
        if (steps := self._steps_without_a_decision()) > 1:
            self._coast = steps, sum(sequence.num_computed for sequence in self._flights)
        else:
            step = self.scheduler.schedule()
            self._step = step, self._seconds_for(step)
        return True

    def _seconds_for(self, step: ScheduledStep) -> float:
        """Copies from host memory run beside the step that asks for them. The next one waits."""
        wait_s = max(self._copied_s - self._clock_s, 0.0)
        self._copied_s = self._clock_s + wait_s + self.tiers.take_copy_seconds()
        if not step.chunks:
            return wait_s
        work = Work.of_step((chunk.start, chunk.end) for chunk in step.chunks)
        seconds = self._cost.seconds(work)
        if work.tokens > work.sequences:
            self._prompt_s += seconds
            self._prompt_tokens += work.tokens
        return wait_s + seconds

    def _enqueue(self, flight: Flight) -> None:
        if flight.delivery:
            self.tiers.land(flight.delivery)
        tokens_left = flight.request.output_tokens - flight.generated_tokens
        ticket = Ticket(flight.length, tokens_left, share=flight.share)
        # Its own number as every token makes each block unique, unless the trace has named it.
        inputs = Inputs([flight.number] * flight.length)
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
        steps = self._coast[0]
        if self._inbox:  # it ends with the step during which the newcomer arrives
            wait_s = self._inbox[0].due_s - self._clock_s
            steps = bisect_left(range(steps), wait_s, lo=1, key=self._coast_seconds)
        if self._clock_s + self._coast_seconds(steps) > self._now_s:
            return False
        self._settle_coast(steps)
        return True

    def _end_coast_early(self) -> None:
        assert self._coast
        spent_s, counts = self._now_s - self._clock_s, range(1, self._coast[0])
        if steps := bisect_right(counts, spent_s, key=self._coast_seconds):
            self._settle_coast(steps)
        self._coast = None

    def _coast_seconds(self, steps: int) -> float:
        assert self._coast
        return self._cost.seconds(Work.of_decoding(steps, len(self._flights), self._coast[1]))

    def _settle_coast(self, steps: int) -> None:
        seconds, self._coast = self._coast_seconds(steps), None
        scheduler, chunks = self.scheduler, []
        scheduler.num_steps += steps
        for sequence, flight in self._flights.items():
            sequence.token_ids += [flight.number] * (steps - 1)
            end, sequence.last_step = len(sequence.token_ids), scheduler.num_steps
            if end > sequence.writable_until:
                scheduler.cache.reserve(sequence, end)
            chunks.append(Chunk(sequence, end - steps, end, steps, False))
        self._settle(ScheduledStep(chunks, []), seconds)

    def _settle(self, step: ScheduledStep, seconds: float) -> None:
        self._clock_s += seconds
        self.scheduler.advance(step)
        for chunk in step.chunks:
            sequence, end, num_scored = chunk.sequence, chunk.end, chunk.num_scored
            if not num_scored:
                continue
            flight, ticket = self._flights[sequence], sequence.ticket
            sequence.token_ids.append(flight.number)
            if end == flight.request.prompt_tokens:
                flight.first_token_s = self._clock_s + self._cost.request_s
            if end + 1 == ticket.prompt_len + ticket.max_new_tokens:
                flight.finished_s = self._clock_s + self._cost.request_s
                self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        self.tiers.save(sequence.hashes[: sequence.num_sealed])
        self.scheduler.remove(sequence)
        if (flight := self._flights.pop(sequence)).cached_tokens is None:
            flight.cached_tokens = sequence.ticket.cached_tokens
        if not flight.finished_s or flight.number < 0:  # another replica will go on with it
            flight.hashes = sequence.hashes
