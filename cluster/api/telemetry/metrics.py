"""Prometheus metrics. Every series has an `owner`: the gateway or replica that counted it.

Any gateway reports every replica, so a scraper that reaches several must drop the duplicates,
as `max by (owner)` does. With `models` in the config, a series of one model has a `model` too.
"""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shoal.cluster.api.quotas import Quotas, TenantUse
from shoal.cluster.api.telemetry.record import Record
from shoal.cluster.status import ClusterStatus
from shoal.engine.errors import ModelFailed, Unavailable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_TOKEN_BATCH = 128
_OPEN, _TOKENS = "shoal_tenant_open_sequences", "shoal_tenant_tokens"
_MILLISECONDS = (1, 2.5, 5, 10, 15, 25, 40, 60, 100, 150, 250, 500)
_BUCKETS = (*(ms / 1000 for ms in _MILLISECONDS), 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_REFUSALS = {
    "INVALID_ARGUMENT": "invalid",
    "NOT_FOUND": "not_found",
    "UNAUTHENTICATED": "unauthenticated",
    "PERMISSION_DENIED": "unauthenticated",
    "RESOURCE_EXHAUSTED": "overloaded",
    "UNAVAILABLE": "unavailable",
}
# Two names, so that a sum of the first counts only the replicas that can answer.
_READY = {"decode": "shoal_replica_ready", "prefill": "shoal_prefill_replica_ready"}
# By field of ReplicaStatus: the name after "shoal_", and the help.
_REPLICA_GAUGES = {
    "total_blocks": ("kv_blocks", "Blocks in the KV pool."),
    "free_blocks": ("kv_blocks_free", "Blocks that no request uses, cached ones included."),
    "booked_blocks": ("kv_blocks_booked", "Blocks promised to requests on their way."),
    "queued_blocks": ("kv_blocks_queued", "Blocks that waiting prompts still need."),
    "host_blocks": ("kv_host_blocks", "Blocks that fit in the host tier."),
    "used_host_blocks": ("kv_host_blocks_used", "Blocks that the host tier holds."),
    "disk_bytes": ("kv_disk_bytes", "Bytes in the disk tier's folder."),
    "running": ("running_requests", "Requests that hold blocks."),
    "waiting": ("waiting_requests", "Requests that hold no blocks yet."),
}
_REPLICA_COUNTERS = {
    "served": ("served_requests", "Requests that the replica finished."),
    "steps": ("steps", "Steps of the engine."),
    "preemptions": ("preemptions", "Times that a running request lost its blocks."),
    "prompt_tokens": ("prefix_cache_queries", "Prompt tokens that the replica received."),
    "cached_tokens": ("prefix_cache_hits", "Prompt tokens that came from the prefix cache."),
    "host_tokens": ("kv_host_restored_tokens", "Tokens restored from host memory."),
    "disk_tokens": ("kv_disk_restored_tokens", "Tokens restored from disk."),
    "damaged_pages": ("kv_damaged_pages", "Files of the disk tier that failed their check."),
    "fetched_tokens": ("kv_fetched_tokens", "Tokens whose KV came from another replica."),
    "fetched_bytes": ("kv_fetched_bytes", "Bytes of KV received from other replicas."),
    "fetch_seconds": ("kv_fetch_seconds", "Time spent receiving KV from other replicas."),
    "failed_fetches": ("kv_failed_fetches", "Fetches that broke off. The rest was computed."),
    "sent_bytes": ("kv_sent_bytes", "Bytes of KV sent to other replicas."),
    "warmed_bytes": ("kv_warmed_bytes", "Bytes of KV that the replica fetched as it started."),
    "handovers": ("handovers", "Running streams that the replica took over with their KV."),
    "drafted_tokens": ("drafted_tokens", "Tokens that speculation proposed."),
    "accepted_tokens": ("accepted_tokens", "Drafted tokens that were kept."),
    "failed_drafts": ("failed_drafts", "Times that a request went on without its assistant."),
    "encoded_images": ("encoded_images", "Images that the vision tower encoded."),
}


class Metrics:
    """What one gateway counts of one model's answers."""

    def __init__(self, gateway: "GatewayMetrics", labels: Sequence[str]) -> None:
        self.time_to_first_token = gateway.first_tokens.labels(*labels)
        self.queue_time = gateway.queue_times.labels(*labels)
        self.duration = gateway.durations.labels(*labels)
        self.prompt_tokens = gateway.prompt_tokens.labels(*labels)
        self.cached_tokens = gateway.cached_tokens.labels(*labels)
        self.moves = gateway.moves.labels(*labels)
        self.queued_requests = gateway.queued_requests.labels(*labels)
        self._gaps = gateway.gaps.labels(*labels)
        self._tokens = gateway.tokens.labels(*labels)
        self._uncounted: list[tuple[int, float | None]] = []

    def note_tokens(self, count: int, gap_s: float | None) -> None:
        """Counted in batches: after a step of the model, the code that counts is in no cache."""
        self._uncounted.append((count, gap_s))
        if len(self._uncounted) >= _TOKEN_BATCH:
            self.count_tokens()

    def count_tokens(self) -> None:
        for count, gap_s in self._uncounted:
            self._tokens.inc(count)
            if gap_s is not None:
                self._gaps.observe(gap_s / count)
        self._uncounted.clear()


class GatewayMetrics:
    """One gateway's own series. With `models`, their first names, series are told apart by them."""

    def __init__(self, owner: str, quotas: Quotas, models: Sequence[str] = ()) -> None:
        self._owner = owner
        self._quotas = quotas
        self._registry = registry = CollectorRegistry()
        self._own = ["owner", "model"] if models else ["owner"]
        self.first_tokens = self._histogram(
            "time_to_first_token", "Time from a request's arrival to its first output."
        )
        self.gaps = self._histogram("inter_token", "Time between the tokens of a choice.")
        self.queue_times = self._histogram(
            "queue_time", "A request's wait on its replica for its first step."
        )
        self.durations = self._histogram(
            "request_duration", "Duration of generations that finished."
        )
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens accepted.")
        self.cached_tokens = self._counter(
            "cached_tokens", "Prompt tokens that came from a prefix cache."
        )
        self.tokens = self._counter("generated_tokens", "Tokens generated for clients.")
        self.moves = self._counter(
            "moved_streams", "Times that a stream lost its replica, counted when it ends."
        )
        self._requests = self._counter(
            "requests",
            "Requests that ended, by protocol, route and code.",
            "protocol",
            "route",
            "code",
        )
        self._by_tenant = self._counter(
            "tenant_requests",
            "Requests with a key that ended, by tenant and code.",
            "tenant",
            "code",
        )
        self._refusals = self._counter("refusals", "Requests refused, by reason.", "reason")
        for model in (None, *models):
            for reason in _REFUSALS.values():  # so that a rate shows the first one
                self._refusals.labels(*self._labels(model), reason)
        self.open_requests = Gauge(
            "shoal_open_requests", "Requests in progress.", ["owner"], registry=registry
        ).labels(owner)
        self.queued_requests = Gauge(
            "shoal_queued_requests",
            "Requests that have no replica yet.",
            self._own,
            registry=registry,
        )
        keys = [self._labels(model) for model in models or [""]]
        self._of_models = {labels: Metrics(self, labels) for labels in keys}

    def of(self, model: str) -> Metrics:
        return self._of_models[self._labels(model)]

    def count(self, record: Record, duration_s: float) -> None:
        own = self._labels(record.model)
        self._requests.labels(*own, record.protocol, record.route, record.code).inc()
        if record.caller.tenant is not None:
            self._by_tenant.labels(*own, record.caller.tenant, record.code).inc()
        reason = _REFUSALS.get(record.code)
        if isinstance(record.error, ModelFailed):
            reason = _REFUSALS[Unavailable.code]
        if reason and record.first_token_s is None:
            self._refusals.labels(*own, reason).inc()
        if record.model is not None:
            metrics = self.of(record.model)
            metrics.moves.inc(record.moves)
            if record.error is None and record.finish_reasons:
                metrics.duration.observe(duration_s)

    def snapshot(self) -> list[Metric]:
        """Plain, picklable data, so that gateways can report each other."""
        for metrics in self._of_models.values():
            metrics.count_tokens()
        families = list(self._registry.collect())
        for family in families:
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
        labels = ["owner", "tenant"]
        sequences = GaugeMetricFamily(
            _OPEN, "Sequences that count against max_running, by tenant.", labels=labels
        )
        tokens = CounterMetricFamily(_TOKENS, "Prompt and output tokens, by tenant.", labels=labels)
        for tenant, count in self._quotas.open_sequences.items():
            sequences.add_metric([self._owner, tenant], count)
            tokens.add_metric([self._owner, tenant], self._quotas.tokens[tenant])
        return [*families, sequences, tokens]

    def _labels(self, model: str | None) -> tuple[str, ...]:
        return (self._owner, model or "")[: len(self._own)]

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(
            f"shoal_{name}_seconds", text, self._own, registry=self._registry, buckets=_BUCKETS
        )

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"shoal_{name}", text, [*self._own, *labels], registry=self._registry)


def tenant_use(families: list[Metric]) -> dict[tuple[str, str], TenantUse]:
    """Reads snapshots back, by gateway and tenant."""

    def values(name: str) -> dict[tuple[str, str], int]:
        samples = [sample for each in families if each.name == name for sample in each.samples]
        return {(s.labels["owner"], s.labels["tenant"]): int(s.value) for s in samples}

    tokens = values(_TOKENS)
    return {key: TenantUse(count, tokens[key]) for key, count in values(_OPEN).items()}


def keep_one_tenant(families: list[Metric], tenant: str) -> None:
    for family in families:
        family.samples = [s for s in family.samples if s.labels.get("tenant", tenant) == tenant]


def owners(families: list[Metric]) -> set[str]:
    return {sample.labels["owner"] for family in families for sample in family.samples}


def cluster_metrics(status: ClusterStatus) -> Iterator[Metric]:
    """The series of the router and the replicas."""
    router = GaugeMetricFamily("shoal_router_up", "1 while the router answers.", labels=["owner"])
    router.add_metric(["router"], status.router.pid is not None)
    yield router
    if status.models:
        failed = GaugeMetricFamily(
            "shoal_model_failed",
            "With several models, 1 while the model cannot be loaded.",
            labels=["owner", "model"],
        )
        for model in status.models:
            failed.add_metric(["router", model.model], model.state == "failed")
        yield failed
    labels = ["owner", "model"] if status.models else ["owner"]
    text = "Requests that the router moved off an overloaded replica."
    moves = CounterMetricFamily("shoal_rebalanced_requests", text, labels=labels)
    for model in status.models or [status]:
        if model.router.pid is not None:  # a 0 in a gap would count all of them again
            moves.add_metric(["router", model.model][: len(labels)], model.router.moves)
    yield moves
    replicas = [([each.id, each.model or ""][: len(labels)], each) for each in status.replicas]
    for role, name in _READY.items():
        ready = GaugeMetricFamily(
            name, f"1 while the {role} replica takes requests.", labels=labels
        )
        for values, replica in replicas:
            if replica.role == role:
                ready.add_metric(values, replica.state == "ready")
        yield ready
    for kind, table in (
        (GaugeMetricFamily, _REPLICA_GAUGES),
        (CounterMetricFamily, _REPLICA_COUNTERS),
    ):
        for field, (name, text) in table.items():
            family = kind(f"shoal_{name}", text, labels=labels)
            for values, replica in replicas:
                family.add_metric(values, getattr(replica, field))
            yield family


class _Merged(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for family in families:
            first = self._by_name.setdefault(family.name, family)
            if first is not family:
                first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._by_name.values()


def render(families: Iterable[Metric]) -> bytes:
    """Prometheus' text format, in which each name has one block whoever owns its series."""
    return generate_latest(_Merged(families))
