"""The simulated cluster: arrivals, reports, placement and scaling, in order of time."""

import itertools
import math
from collections import Counter, deque
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from shoal.cluster.routing.autoscaling import AutoscalingSettings, Demand
from shoal.cluster.routing.messages import PlacementRequest
from shoal.cluster.routing.policies import PolicyName
from shoal.cluster.routing.queue_share import is_light
from shoal.cluster.routing.router import Router
from shoal.cluster.simulator.cost import CostModel
from shoal.cluster.simulator.replica import Flight, SimulatedReplica
from shoal.cluster.simulator.scaler import TICK_S, Scaler
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.policies import POLICIES
from shoal.engine.scheduling.scheduler import Scheduler

REPORT_INTERVAL_S = 0.05


@dataclass(frozen=True)
class Setup:
    min_replicas: int
    max_replicas: int
    num_blocks: int  # per replica
    block_size: int
    max_batch_tokens: int
    max_running: int = 256
    max_queued: int = 1024  # in the whole cluster
    max_model_len: int | None = None
    scheduler: str = "fifo"
    admission_margin: float = 0.01
    prefix_caching: bool = True
    weights: dict[str, float] = field(default_factory=dict)  # of tenants
    autoscaling: AutoscalingSettings = field(default_factory=AutoscalingSettings)
    cost: CostModel = field(default_factory=CostModel)

    @property
    def capacity(self) -> Capacity:
        pool_tokens = self.num_blocks * self.block_size
        max_model_len = min(self.max_model_len or pool_tokens, pool_tokens)
        budget = self.max_batch_tokens
        return Capacity(self.num_blocks, self.block_size, max_model_len, budget, budget)


class Sample(NamedTuple):
    time_s: float
    replicas: int  # that are ready
    utilization: float  # their mean `Demand.utilization`


class SimulatedCluster:
    def __init__(self, setup: Setup, policy: PolicyName) -> None:
        self.samples: list[Sample] = []
        self.preemptions = 0
        self._setup = setup
        self._now_s = 0.0
        self._router = Router(setup.block_size, policy, clock=lambda: self._now_s)
        self._scaler = Scaler(setup.min_replicas, setup.max_replicas, setup.autoscaling)
        self._names = (f"replica-{number}" for number in itertools.count())
        self._replicas = dict(self._new_replica(0.0) for _ in range(setup.min_replicas))
        self._draining: list[SimulatedReplica] = []
        self._queue: deque[Flight] = deque()  # at the gateway, while no replica is ready
        self._next_tick_s = 0.0
        self._replica_seconds = 0.0

    @property
    def mean_replicas(self) -> float:
        """What the run would cost: replicas count while they start and drain, too."""
        return self._replica_seconds / self._next_tick_s

    def arrive(self, flight: Flight) -> bool:
        """Take the next flight, and fill in its times later. False if too many are waiting."""
        arrival_s = flight.request.arrival_s
        while self._next_tick_s <= arrival_s:
            self._tick(arrival_s)
        # Of the reports since the last placement, the router needs only the latest.
        reported_s = arrival_s // REPORT_INTERVAL_S * REPORT_INTERVAL_S
        if reported_s > self._now_s:
            self._advance(reported_s)
        waiting = len(self._queue) + sum(r.num_waiting for r in self._replicas.values())
        if waiting >= max(self._setup.max_queued, 1) and not self._is_let_past(flight, waiting):
            return False
        self._queue.append(flight)
        self._place_queue(arrival_s)
        return True

    def finish(self) -> None:
        while self._open_requests():
            self._tick(0.0)
        for replica in self._replicas.values():
            self.preemptions += replica.scheduler.num_preemptions

    def _is_let_past(self, flight: Flight, waiting: int) -> bool:
        if not flight.share.name or waiting >= 2 * self._setup.max_queued + self._setup.max_running:
            return False
        flights = itertools.chain(self._queue, *(r.flights for r in self._replicas.values()))
        return is_light(flight.share, 1, Counter(each.share for each in flights))

    def _tick(self, next_arrival_s: float) -> None:
        self._advance(self._next_tick_s)
        self._place_queue(self._now_s)
        demands = {replica.name: Demand.of(replica.stats()) for replica in self._ready()}
        utilization = fmean(d.utilization for d in demands.values()) if demands else 0.0
        self.samples.append(Sample(self._now_s, len(demands), utilization))
        open_requests = self._open_requests()
        self._resize(self._scaler.tick(self._now_s, demands, open_requests))

        ticks = 1
        if not open_requests and len(demands) == self._scaler.target == self._setup.min_replicas:
            ticks = max(math.floor((next_arrival_s - self._now_s) / TICK_S) - 60, 1)  # a long lull
        self._next_tick_s += ticks * TICK_S
        self._replica_seconds += ticks * TICK_S * (len(self._replicas) + len(self._draining))

    def _advance(self, now_s: float) -> None:
        self._now_s = now_s
        for replica in self._draining:
            replica.run_until(now_s)
        for replica in self._ready():
            replica.run_until(now_s)
            if self._router.report(replica.reporter.next_report()):
                replica.reporter.resync()

    def _place_queue(self, now_s: float) -> None:
        candidates = [replica.name for replica in self._ready()]
        while self._queue:
            flight = self._queue[0]
            request = PlacementRequest(
                booking_id=str(flight.number),
                prompt_tokens=flight.request.prompt_tokens,
                output_tokens=None,  # the trace knows how long the answer was; a router does not
                block_hashes=flight.hashes,
                candidates=candidates,
            )
            if (placement := self._router.place(request)) is None:
                return
            flight.placed_s = now_s
            self._replicas[placement.replica_id].submit(self._queue.popleft())

    def _resize(self, target: int) -> None:
        while len(self._replicas) < target:
            self._replicas.update([self._new_replica(self._now_s + self._setup.cost.startup_s)])
        while len(self._replicas) > target:
            name, newest = self._replicas.popitem()  # Ray Serve's choice, whatever its load
            self._router.forget(name)
            self._draining.append(newest)
        for replica in [replica for replica in self._draining if not replica.num_requests]:
            self.preemptions += replica.scheduler.num_preemptions
            self._draining.remove(replica)

    def _new_replica(self, ready_s: float) -> tuple[str, SimulatedReplica]:
        setup, name = self._setup, next(self._names)
        scheduler = Scheduler(
            setup.capacity,
            POLICIES[setup.scheduler](),
            max_running=setup.max_running,
            admission_margin=setup.admission_margin,
            prefix_caching=setup.prefix_caching,
        )
        return name, SimulatedReplica(name, scheduler, setup.cost, ready_s)

    def _ready(self) -> list[SimulatedReplica]:
        return [replica for replica in self._replicas.values() if replica.ready_s <= self._now_s]

    def _open_requests(self) -> int:
        replicas = itertools.chain(self._replicas.values(), self._draining)
        return len(self._queue) + sum(replica.num_requests for replica in replicas)
