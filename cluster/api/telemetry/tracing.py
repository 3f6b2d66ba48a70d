"""Whether the standard `OTEL_*` variables ask for traces. The SDK is imported only if they do."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from shoal.cluster.api.telemetry.record import Record

TRACE_HEADERS = ("traceparent", "tracestate")
PROTOCOLS = ("http/protobuf", "grpc")


class Tracing(Protocol):
    def trace(self, record: "Record", ended: float) -> None:
        """Queue the spans of a call that has ended. It never waits for the collector."""

    def close(self) -> None:
        """Send what is queued. Blocks for two seconds at most."""


def trace_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}


def start_tracing(owner: str, notice: Callable[[str], None]) -> Tracing | None:
    """A value that Shoal cannot honour only warns, since it may be meant for another program."""
    exporters = {name.strip() for name in _variable("TRACES_EXPORTER").split(",")} - {""}
    has_endpoint = bool(_exporter_variable("ENDPOINT"))
    if (
        _variable("SDK_DISABLED") == "true"
        or "none" in exporters
        or not (exporters or has_endpoint)
    ):
        return None
    protocol = _exporter_variable("PROTOCOL") or PROTOCOLS[0]
    try:
        if exporters and "otlp" not in exporters:
            raise ValueError("OTEL_TRACES_EXPORTER must be otlp or none")
        if protocol not in PROTOCOLS:
            raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(PROTOCOLS)}")
        from shoal.cluster.api.telemetry.otlp import OtlpTracing

        return OtlpTracing(protocol, owner, notice)
    except Exception as error:  # the SDK raises many kinds for a bad variable
        notice(f"WARNING: traces are off: {error}")
        return None


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()


def _exporter_variable(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")
