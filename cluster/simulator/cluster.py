"""The simulated cluster: arrivals, reports, placement and scaling, in order of time."""

import itertools
import math
from collections import Counter, deque
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from shoal.cluster.routing.messages import ChosenReplica, PlacementRequest
from shoal.cluster.routing.policies import PolicyName
from shoal.cluster.routing.queue_share import is_light
from shoal.cluster.routing.router import Router
from shoal.cluster.simulator.fleet import SimulatedFleet
from shoal.cluster.simulator.moves import SimulatedMoves
from shoal.cluster.simulator.replica import Flight, SimulatedReplica
from shoal.cluster.simulator.scaler import TICK_S
from shoal.cluster.simulator.setup import Setup

REPORT_INTERVAL_S = 0.05


class Sample(NamedTuple):
    time_s: float
    replicas: int  # that are ready
    utilization: float  # their mean `Demand.utilization`


class _Prefill(NamedTuple):
    flight: Flight
    replica: SimulatedReplica
    prompt: Flight  # the flight's prompt alone
    prefiller: SimulatedReplica


class SimulatedCluster:
    def __init__(self, setup: Setup, policy: PolicyName) -> None:
        self.samples: list[Sample] = []
        self._setup = setup
        self._now_s = 0.0
        self._router = Router(
            setup.block_size, policy, fetches=setup.fetches, clock=lambda: self._now_s
        )
        self.moves = SimulatedMoves(self._router, setup.max_running)
        self._decode = SimulatedFleet("decode", setup.min_replicas, setup.max_replicas, setup)
        counts = setup.min_prefill_replicas, setup.max_prefill_replicas
        self._prefill = SimulatedFleet("prefill", *counts, setup)
        self._queue: deque[Flight] = deque()  # at the gateway, while no replica is ready
        self._prefills: list[_Prefill] = []
        self._lacked_prefiller = False
        self._next_tick_s = 0.0
        self._replica_seconds = 0.0

    @property
    def replicas(self) -> dict[str, SimulatedReplica]:
        """Of both kinds, stopped ones too."""
        return self._decode.every | self._prefill.every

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
        waiting = len(self._queue) + sum(r.num_waiting for r in self._decode.alive)
        if waiting >= max(self._setup.max_queued, 1) and not self._is_let_past(flight, waiting):
            return False
        self._queue.append(flight)
        self._place_queue(arrival_s)
        return True

    def finish(self) -> None:
        while self._open_requests():
            self._tick(0.0)

    def _is_let_past(self, flight: Flight, waiting: int) -> bool:
        if not flight.share.name or waiting >= 2 * self._setup.max_queued + self._setup.max_running:
            return False
        flights = itertools.chain(self._queue, *(r.flights for r in self._decode.alive))
        return is_light(flight.share, 1, Counter(each.share for each in flights))

    def _tick(self, next_arrival_s: float) -> None:
        self._advance(now_s := self._next_tick_s)
        self._place_queue(now_s)
        ready = self._decode.ready(now_s)
        if self._setup.rebalances and len(ready) > 1:
            self.moves.rebalance(ready, now_s)
        for replica in self._decode.draining if self._setup.prefix_caching else ():
            self.moves.empty(replica, ready, now_s)
        demands, open_requests = self._decode.demands(now_s), self._open_requests()
        utilization = fmean(d.utilization for d in demands.values()) if demands else 0.0
        self.samples.append(Sample(now_s, len(demands), utilization))
        leaving = self._decode.scale(now_s, demands, open_requests)
        prompts, self._lacked_prefiller = len(self._prefills) + self._lacked_prefiller, False
        for name in leaving + self._prefill.scale(now_s, self._prefill.demands(now_s), prompts):
            self._router.forget(name)

        ticks, fleets = 1, (self._decode, self._prefill)
        if not open_requests and all(fleet.is_at_minimum(now_s) for fleet in fleets):
            ticks = max(math.floor((next_arrival_s - now_s) / TICK_S) - 60, 1)  # a long lull
        self._next_tick_s += ticks * TICK_S
        self._replica_seconds += ticks * TICK_S * sum(len(fleet.alive) for fleet in fleets)

    def _advance(self, now_s: float) -> None:
        self._now_s = now_s
        self._run(self._prefill)
        for each in [each for each in self._prefills if each.prompt.finished_s]:
            self._prefills.remove(each)
            each.replica.take_prefilled(each.flight, each.prompt, each.prefiller)
        self._run(self._decode)

    def _run(self, fleet: SimulatedFleet) -> None:
        for replica in fleet.draining:
            replica.run_until(self._now_s)
        for replica in fleet.ready(self._now_s):
            replica.run_until(self._now_s)
            if self._router.report(replica.reporter.next_report()):
                replica.reporter.resync()

    def _place_queue(self, now_s: float) -> None:
        while self._queue and (chosen := self._place(self._queue[0], self._decode)):
            flight, replica = self._queue.popleft(), self._decode.every[chosen.replica_id]
            if not (self._is_long(flight, chosen) and self._start_prefill(flight, replica, now_s)):
                replica.submit(flight, self._source(chosen), now_s)

    def _place(self, flight: Flight, fleet: SimulatedFleet) -> ChosenReplica | None:
        request = PlacementRequest(
            booking_id=str(flight.number),
            prompt_tokens=flight.request.prompt_tokens,
            # The trace knows how long the answer was; a router does not.
            output_tokens=1 if fleet is self._prefill else None,
            block_hashes=flight.hashes,
            candidates=[replica.name for replica in fleet.ready(self._now_s)],
        )
        return self._router.place(request)

    def _source(self, chosen: ChosenReplica) -> SimulatedReplica | None:
        return self.replicas[chosen.source_id] if chosen.source_id else None

    def _is_long(self, flight: Flight, chosen: ChosenReplica) -> bool:
        setup = self._setup
        uncached = flight.request.prompt_tokens // setup.block_size - chosen.cached_blocks
        is_long = uncached * setup.block_size >= setup.prefill_threshold
        return is_long and setup.max_prefill_replicas > 0

    def _start_prefill(self, flight: Flight, replica: SimulatedReplica, now_s: float) -> bool:
        request = replace(flight.request, output_tokens=1)
        prompt = Flight(-1 - flight.number, request, flight.hashes, flight.share)
        if (chosen := self._place(prompt, self._prefill)) is None:
            self._lacked_prefiller = True
            return False
        prefiller = self._prefill.every[chosen.replica_id]
        prefiller.submit(prompt, self._source(chosen), now_s)
        replica.await_prefill(flight, now_s)
        self._prefills.append(_Prefill(flight, replica, prompt, prefiller))
        return True

    def _open_requests(self) -> int:
        return len(self._queue) + sum(replica.num_requests for replica in self._decode.alive)
