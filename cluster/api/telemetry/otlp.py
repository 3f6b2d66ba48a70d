"""Sends spans with OpenTelemetry's SDK, which reads the rest of the `OTEL_*` variables itself."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import wait
from importlib.metadata import version

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shoal.cluster.api.telemetry.record import Record
from shoal.cluster.api.telemetry.spans import call_span, stage_spans
from shoal.cluster.background import on_own_thread

_FLUSH_S = 2.0
_BETWEEN_WARNINGS_S = 600.0


class OtlpTracing:
    def __init__(self, protocol: str, owner: str, notice: Callable[[str], None]) -> None:
        own = {"service.name": "shoal", "service.instance.id": owner}
        own["service.version"] = version("shoal-serve")
        resource = Resource.create(own).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._exporter = _exporter(protocol)
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("shoal")
        self._propagator = TraceContextTextMapPropagator()
        self._warnings = _RareWarnings(notice)
        self._warnings.attach()

    def trace(self, record: Record, ended: float) -> None:
        epoch_ns = time.time_ns() - time.monotonic_ns()

        def wall_ns(moment: float) -> int:
            return epoch_ns + round(moment * 1e9)

        whole = call_span(record, ended)
        caller = self._propagator.extract(record.trace_headers, Context())
        root = self._tracer.start_span(
            whole.name, caller, SpanKind.SERVER, whole.attributes, start_time=wall_ns(whole.start)
        )
        if not root.is_recording():
            return
        record.trace_id = f"{root.get_span_context().trace_id:032x}"
        parent = set_span_in_context(root, Context())
        for stage in stage_spans(record, ended):
            span = self._tracer.start_span(
                stage.name, parent, attributes=stage.attributes, start_time=wall_ns(stage.start)
            )
            span.end(wall_ns(stage.end))
        if record.error is not None and record.error.http_status >= 500:
            root.set_status(StatusCode.ERROR)  # with no message, which may quote the request
        root.end(wall_ns(whole.end))

    def close(self) -> None:
        flush = on_own_thread(self._provider.shutdown)
        if wait([flush], _FLUSH_S).not_done:
            self._exporter.shutdown()  # ends its retries
        self._warnings.detach()


def _exporter(protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


class _RareWarnings(logging.Handler):
    """The SDK logs each retry, and quotes a caller's malformed `tracestate`."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._notice = notice
        self._warned_at = -math.inf
        self._logger = logging.getLogger("opentelemetry")

    def attach(self) -> None:
        self._logger.addHandler(self)
        self._logger.propagate = False

    def detach(self) -> None:
        self._logger.removeHandler(self)
        self._logger.propagate = True

    def emit(self, record: logging.LogRecord) -> None:
        is_of_export = record.name.startswith(
            ("opentelemetry.exporter", "opentelemetry.sdk._shared")
        )
        if is_of_export and time.monotonic() - self._warned_at > _BETWEEN_WARNINGS_S:
            self._warned_at = time.monotonic()
            self._notice(f"WARNING: traces may be lost: {record.getMessage()}")
