"""A call's spans, worked out from its record once it has ended. None holds a user's text."""

from collections.abc import Iterator
from dataclasses import dataclass

from shoal.cluster.api.telemetry.fields import field_at_fault
from shoal.cluster.api.telemetry.record import Asked, Record
from shoal.cluster.history import Stay
from shoal.engine.errors import Cancelled, DeadlineExceeded, InvalidRequest, Unavailable

Value = str | int | float | list[str]

_OPERATIONS = {"complete": "text_completion", "images": "chat", "embed": "embeddings"}
_SAMPLING = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")
_MAX_REQUESTS = 16  # a call may have thousands, and their spans would push all others out
_INT64 = 2**63  # OTLP holds no larger integer


@dataclass(frozen=True, slots=True)
class TimedSpan:
    name: str
    start: float  # on `time.monotonic`'s clock
    end: float
    attributes: dict[str, Value]


def call_span(record: Record, ended: float) -> TimedSpan:
    name, error = record.route, record.error
    attributes: dict[str, Value | None] = {
        "shoal.request_id": record.request_id,
        "shoal.tenant": record.caller.tenant,
        "shoal.moves": record.moves or None,
        "error.type": error.code if error else None,
        "shoal.field": field_at_fault(str(error)) if isinstance(error, InvalidRequest) else None,
    }
    if record.protocol == "http":
        attributes["http.route"] = record.route
    else:
        attributes |= {"rpc.system.name": "grpc", "rpc.method": record.route}
    if record.asked is not None:
        attributes |= _of_request(record, record.asked) | _of_response(record)
        name = f"{attributes['gen_ai.operation.name']} {attributes['gen_ai.request.model']}"
    return TimedSpan(name, record.started, ended, _known(attributes))


def stage_spans(record: Record, ended: float) -> Iterator[TimedSpan]:
    """Where the call's first requests spent their time."""
    by_request: dict[str, list[Stay]] = {}
    for stay in record.stays:
        if stay.request_id in by_request or len(by_request) < _MAX_REQUESTS:
            by_request.setdefault(stay.request_id, []).append(stay)
    for number, stays in enumerate(by_request.values()):
        for before, stay in zip([None, *stays], stays, strict=False):
            own: dict[str, Value | None] = {
                "shoal.request": number,
                "shoal.replica": stay.replica_id,
            }
            for name, start, end, attributes in _stages(stay, before, stay.ended_at or ended):
                yield TimedSpan(name, start, end, _known(own | attributes))
    gave_up = isinstance(record.error, Cancelled | DeadlineExceeded | Unavailable)
    if record.asked is not None and gave_up and not record.stays:
        yield TimedSpan("queue", record.asked.at, ended, {"shoal.queue": "gateway"})


def _stages(
    stay: Stay, before: Stay | None, end: float
) -> Iterator[tuple[str, float, float, dict[str, Value | None]]]:
    if before is None:
        yield "queue", stay.queued_at, stay.routing_at, {"shoal.queue": "gateway"}
    else:
        began = min(stay.queued_at, before.ended_at or stay.queued_at)
        cause: dict[str, Value | None] = {"shoal.reason": before.ending}
        yield "move", began, stay.routing_at, cause | {"shoal.source": before.replica_id}
    yield "route", stay.routing_at, stay.sent_at, {}
    now, first_output = stay.sent_at, stay.first_output_at or end
    if stay.source_id is not None:
        fetched: dict[str, Value | None] = {
            "shoal.source": stay.source_id,
            "shoal.source.role": "prefill" if stay.is_prefilled else "decode",
            "shoal.tokens": stay.fetched_tokens,
        }
        now = min(stay.fetched_at or first_output, first_output)
        yield "fetch", stay.sent_at, now, fetched
    if stay.queued_s is not None:
        start, now = now, min(now + stay.queued_s, first_output)
        yield "queue", start, now, {"shoal.queue": "replica"}
    if now < first_output:
        yield "prefill", now, first_output, {}
    if stay.tokens:
        yield "decode", first_output, end, {"shoal.tokens": stay.tokens}


def _of_request(record: Record, asked: Asked) -> dict[str, Value | None]:
    attributes: dict[str, Value | None] = {
        "gen_ai.provider.name": "shoal",
        "gen_ai.operation.name": _OPERATIONS.get(asked.task, asked.task),
        "gen_ai.request.model": asked.model or record.model,
    }
    if asked.task in ("embed", "rerank"):
        return attributes
    options = asked.options
    return attributes | {
        "gen_ai.request.max_tokens": options.max_new_tokens,
        "gen_ai.request.choice.count": options.num_choices if options.num_choices > 1 else None,
        "gen_ai.request.seed": options.seed if (options.seed or 0) < _INT64 else None,
        **{f"gen_ai.request.{name}": getattr(options, name) for name in _SAMPLING},
    }


def _of_response(record: Record) -> dict[str, Value | None]:
    usage = record.usage
    if not usage.prompt_tokens:  # no replica accepted it
        return {}
    return {
        "gen_ai.response.model": record.model,
        "gen_ai.response.finish_reasons": sorted(record.finish_reasons) or None,
        "gen_ai.response.time_to_first_chunk": record.first_token_s,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
    }


def _known(attributes: dict[str, Value | None]) -> dict[str, Value]:
    return {name: value for name, value in attributes.items() if value is not None}
