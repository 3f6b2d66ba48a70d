"""One trace under one routing policy, from requests to figures."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from shoal.cluster.latency import Latency
from shoal.cluster.routing.policies import PolicyName
from shoal.cluster.simulator.cluster import Sample, SimulatedCluster
from shoal.cluster.simulator.prompts import pooled_hits, prompt_hashes
from shoal.cluster.simulator.replica import Flight
from shoal.cluster.simulator.setup import Setup
from shoal.cluster.simulator.traces import TraceRequest
from shoal.engine.errors import SetupError
from shoal.engine.scheduling.share import FairShare


@dataclass(frozen=True)
class TenantSummary:
    served: int
    refused: int
    first_token_ms: Latency | None


@dataclass(frozen=True)
class Summary:
    routing: str
    served: int
    too_long: int  # for a replica
    refused: int  # by a full queue
    seconds: float
    output_tokens_per_s: float
    hit_rate: float  # the share of prompt blocks that came from a prefix cache
    first_token_ms: Latency
    per_token_ms: Latency | None  # of each request's mean, after its first token
    preemptions: int
    host_tokens: int  # restored from there
    disk_tokens: int
    fetched_tokens: int  # from another replica
    moves: int  # of requests, from one replica to another
    mean_replicas: float
    peak_replicas: int
    tenants: dict[str, TenantSummary]  # if the trace names any


@dataclass(frozen=True)
class Outcome:
    summary: Summary
    first_tokens: list[tuple[float, float]]  # each request's arrival and wait, in seconds
    samples: list[Sample]

    def first_token_timeline(self, slices: int) -> list[float | None]:
        """The p99 in milliseconds of the requests that arrived in each equal slice of the run."""
        waits = self._slice(self.first_tokens, slices)
        return [Latency.of(values).p99 if values else None for values in waits]

    def replica_timeline(self, slices: int) -> list[float]:
        return self._means([(sample.time_s, sample.replicas) for sample in self.samples], slices)

    def utilization_timeline(self, slices: int) -> list[float]:
        """In percent."""
        return self._means([(s.time_s, 100 * s.utilization) for s in self.samples], slices)

    def _means(self, points: Iterable[tuple[float, float]], slices: int) -> list[float]:
        """A slice with no sample keeps the level of the one before."""
        levels = [0.0]
        for values in self._slice(points, slices):
            levels.append(fmean(values) if values else levels[-1])
        return levels[1:]

    def _slice(self, points: Iterable[tuple[float, float]], slices: int) -> list[list[float]]:
        groups: list[list[float]] = [[] for _ in range(slices)]
        for time_s, value in points:
            groups[min(int(time_s / self.summary.seconds * slices), slices - 1)].append(value)
        return groups


class Simulation:
    def __init__(self, trace: Sequence[TraceRequest], setup: Setup) -> None:
        limit = setup.capacity.max_model_len
        self._trace = [
            replace(r, output_tokens=min(r.output_tokens, limit - r.prompt_tokens))
            for r in trace
            if r.prompt_tokens < limit
        ]
        if not self._trace:
            raise SetupError(f"no prompt of the trace fits a replica, which holds {limit} tokens")
        self._too_long = len(trace) - len(self._trace)
        self._hashes = prompt_hashes(self._trace, setup.block_size)
        if not setup.prefix_caching:
            self._hashes = [[] for _ in self._trace]
        if not any(self._hashes):
            # A cache then serves only requests that move, and it takes much of a run's time.
            setup = replace(setup, host_blocks=0, disk_blocks=0)
            can_move = setup.max_replicas + setup.max_prefill_replicas > 1
            setup = replace(setup, prefix_caching=setup.prefix_caching and can_move)
        self._setup = setup

    def pooled_hit_rate(self) -> float:
        """What routing aims for: the hit rate of one cache as large as all the replicas' tiers."""
        setup = self._setup
        # The disk holds copies of what is in memory.
        each = max(setup.num_blocks + setup.host_blocks, setup.disk_blocks)
        num_blocks = each * (setup.max_replicas + setup.max_prefill_replicas)
        return round(pooled_hits(self._hashes, num_blocks) / self._prompt_blocks(self._trace), 4)

    def run(self, policy: PolicyName, on_arrival: Callable[[], object] = lambda: None) -> Outcome:
        cluster, flights = SimulatedCluster(self._setup, policy), []
        for number, (request, hashes) in enumerate(zip(self._trace, self._hashes, strict=True)):
            share = FairShare(request.tenant, self._setup.weights.get(request.tenant, 1.0))
            if cluster.arrive(flight := Flight(number, request, hashes, share)):
                flights.append(flight)
            on_arrival()
        cluster.finish()
        replicas = cluster.replicas.values()
        first_tokens = [
            (f.request.arrival_s, f.first_token_s - f.request.arrival_s) for f in flights
        ]
        served = [flight.request for flight in flights]
        seconds = max(flight.finished_s for flight in flights)
        cached_blocks = sum(each.cached_tokens or 0 for each in flights) / self._setup.block_size
        summary = Summary(
            routing=policy,
            served=len(flights),
            too_long=self._too_long,
            refused=len(self._trace) - len(flights),
            seconds=round(seconds, 6),
            output_tokens_per_s=round(sum(r.output_tokens for r in served) / seconds, 1),
            hit_rate=round(cached_blocks / self._prompt_blocks(served), 4),
            first_token_ms=Latency.of(wait for _, wait in first_tokens),
            per_token_ms=Latency.if_any(
                (f.finished_s - f.first_token_s) / (f.request.output_tokens - 1)
                for f in flights
                if f.request.output_tokens > 1
            ),
            preemptions=sum(each.scheduler.num_preemptions for each in replicas),
            host_tokens=sum(r.scheduler.tiers.stats().get("host_tokens", 0) for r in replicas),
            disk_tokens=sum(each.tiers.disk_tokens for each in replicas),
            fetched_tokens=sum(each.tiers.fetched_tokens for each in replicas),
            moves=cluster.moves.count,
            mean_replicas=round(cluster.mean_replicas, 2),
            peak_replicas=max(sample.replicas for sample in cluster.samples),
            tenants=self._by_tenant(flights),
        )
        return Outcome(summary, first_tokens, cluster.samples)

    def _by_tenant(self, flights: Iterable[Flight]) -> dict[str, TenantSummary]:
        waits = defaultdict(list)
        for flight in flights:
            waits[flight.request.tenant].append(flight.first_token_s - flight.request.arrival_s)
        sent = Counter(request.tenant for request in self._trace if request.tenant)
        return {
            name: TenantSummary(
                len(waits[name]), count - len(waits[name]), Latency.if_any(waits[name])
            )
            for name, count in sent.most_common()
        }

    def _prompt_blocks(self, requests: Iterable[TraceRequest]) -> int:
        return sum(-(-request.prompt_tokens // self._setup.block_size) for request in requests)
