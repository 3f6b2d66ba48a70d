"""Traces, as a real OTLP receiver gets them."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from shoal.cluster.api.telemetry import otlp
from shoal.cluster.api.telemetry.record import Record
from shoal.cluster.api.telemetry.spans import stage_spans
from shoal.cluster.api.telemetry.tracing import PROTOCOLS, start_tracing, trace_variables
from shoal.cluster.config.model import Config
from shoal.cluster.config.sources import load_config
from shoal.cluster.history import Stay
from shoal.engine.errors import ShoalError, Unavailable
from shoal.protos import generation_pb2 as pb
from tests.cluster.api.backends import REPLICA, ScriptedBackend
from tests.cluster.api.fronts import wait_for
from tests.cluster.collector import PARENT_ID, TRACE_ID, TRACEPARENT, attributes, collecting

SECRET = "my private words"
CHAT = {"messages": [{"role": "user", "content": SECRET}]}
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in trace_variables():
        monkeypatch.delenv(name)


@pytest.fixture
def traced(serve, monkeypatch):
    """Gives fronts and their collector. That has every span once the block is left."""
    monkeypatch.setattr(otlp, "_FLUSH_S", 60)  # however busy the machine is

    @contextmanager
    def start(protocol="http/protobuf", variables=None, **settings):
        notices = []
        with collecting(protocol) as collector:
            late = {"OTEL_BSP_SCHEDULE_DELAY": "600000"}  # so that only closing sends them
            for name, value in (collector.variables | late | (variables or {})).items():
                monkeypatch.setenv(name, value)
            tracing = start_tracing("gateway-1", notices.append)
            try:
                fronts = serve(tracing=tracing, **settings)
                yield fronts, collector
                wait_for(lambda: not fronts.service.active)
                fronts.stop()
            finally:
                tracing.close()
        assert notices == []
        assert not [each for each in threading.enumerate() if each.name.startswith("Otel")]
        assert logging.getLogger("opentelemetry").propagate

    return start


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_front_continues_the_callers_trace_and_no_span_holds_its_text(traced, protocol):
    headers = {"traceparent": TRACEPARENT, "tracestate": "vendor=1"}
    bodies = {
        "/v1/completions": {"prompt": SECRET, "stop": SECRET},
        "/v1/chat/completions": CHAT | {"stream": True},
        "/v1/responses": {"input": SECRET},
        "/v1/messages": CHAT | {"model": "tiny", "max_tokens": 9},
    }
    variables = {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=a"}
    settings = {"served_model_name": "tiny", "log_prompts": True}
    with traced(protocol, variables, **settings) as (fronts, collector):
        for path, body in bodies.items():
            fronts.http.post(path, json=body, headers=headers).raise_for_status()
        metadata = [*headers.items()]
        fronts.stub.Generate(pb.GenerateRequest(prompt=SECRET), metadata=metadata)
        list(fronts.stub.GenerateStream(pb.GenerateRequest(prompt=SECRET), metadata=metadata))
        fronts.http.get("/health", headers=headers)

    calls = {
        each.get("http.route") or each["rpc.method"]: call.name
        for call, each in ((call, attributes(call)) for call in collector.calls)
    }
    assert calls == {
        **dict.fromkeys(bodies, "chat tiny"),
        **dict.fromkeys(("/v1/completions", "Generate", "GenerateStream"), "text_completion tiny"),
    }
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE_ID}
    assert {(c.parent_span_id.hex(), c.trace_state) for c in collector.calls} == {
        (PARENT_ID, "vendor=1")
    }
    assert {line["trace_id"] for line in fronts.log} == {TRACE_ID}
    assert collector.headers["x-team"] == "a"
    resource = attributes(collector.exports[0].resource)
    assert (resource["service.name"], resource["service.instance.id"]) == ("shoal", "gateway-1")
    assert not [e for e in collector.exports if SECRET.encode() in e.SerializeToString()]


def test_a_call_has_the_genai_attributes(traced):
    settings = {"served_model_name": ["tiny", "alias"], "tenants": {"ann": {"api_key": "key"}}}
    body = {"model": "alias", "prompt": [5, 6, 7], "max_tokens": 9, "temperature": 0.5, "n": 2}
    with traced(variables={"OTEL_SERVICE_NAME": "chat"}, **settings) as (fronts, collector):
        fronts.http.headers.update({"x-api-key": "key", "x-request-id": "mine"})
        fronts.complete(**body, seed=7)
        fronts.complete(**body, seed=2**63)

    call, huge_seed = sorted(collector.calls, key=lambda call: call.start_time_unix_nano)
    found = attributes(call)
    duration_s = (call.end_time_unix_nano - call.start_time_unix_nano) / 1e9
    assert 0 < found.pop("gen_ai.response.time_to_first_chunk") <= duration_s
    assert found == {
        "gen_ai.provider.name": "shoal",
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": "alias",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.choice.count": 2,
        "gen_ai.request.seed": 7,
        "gen_ai.response.model": "tiny",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.output_tokens": 4,
        "http.route": "/v1/completions",
        "shoal.request_id": "mine",
        "shoal.tenant": "ann",
    }
    assert not call.parent_span_id
    assert "gen_ai.request.seed" not in attributes(huge_seed)
    assert attributes(collector.exports[0].resource)["service.name"] == "chat"


def test_a_real_engines_stages_follow_each_other(traced, tiny):
    with traced(backend=tiny.backend) as (fronts, collector):
        fronts.complete(prompt="Hello", max_tokens=5, ignore_eos=True)
        fronts.complete(prompt=["Hello"] * 20, max_tokens=0)

    call, wide = sorted(collector.calls, key=lambda call: call.start_time_unix_nano)
    stages = collector.children(call)
    assert [span.name for span in stages] == ["queue", "route", "queue", "prefill", "decode"]
    times = [
        time for span in stages for time in (span.start_time_unix_nano, span.end_time_unix_nano)
    ]
    times = [call.start_time_unix_nano, *times, call.end_time_unix_nano]
    assert times == sorted(times)
    assert attributes(stages[-1]) == {
        "shoal.request": 0,
        "shoal.replica": REPLICA,
        "shoal.tokens": 5,
    }
    assert len({attributes(span)["shoal.request"] for span in collector.children(wide)}) == 16
    assert "decode" not in [span.name for span in collector.children(wide)]


def test_fetches_and_moves_have_spans():
    record = Record("http", "/v1/completions", started=1)
    prefilled = {"source_id": "p", "is_prefilled": True, "fetched_at": 6, "fetched_tokens": 64}
    ran = {"queued_s": 1, "first_output_at": 8, "tokens": 3}
    record.stays = [
        Stay("r", "a", 2, 3, 4, **prefilled, **ran, ended_at=11, ending="drained"),
        Stay("r", "b", 9, 11, 12, source_id="a", ended_at=13, ending="lost"),
        Stay("r", "c", 13, 15, 16, first_output_at=18, tokens=2),
    ]
    spans = list(stage_spans(record, ended=20))
    assert [(s.attributes["shoal.replica"], s.name, s.start, s.end) for s in spans] == [
        *[("a", "queue", 2, 3), ("a", "route", 3, 4), ("a", "fetch", 4, 6)],
        *[("a", "queue", 6, 7), ("a", "prefill", 7, 8), ("a", "decode", 8, 11)],
        *[("b", "move", 9, 11), ("b", "route", 11, 12), ("b", "fetch", 12, 13)],
        *[("c", "move", 13, 15), ("c", "route", 15, 16), ("c", "prefill", 16, 18)],
        ("c", "decode", 18, 20),
    ]
    assert (
        spans[2].attributes.items() >= {"shoal.source.role": "prefill", "shoal.tokens": 64}.items()
    )
    moves = [span.attributes for span in spans if span.name == "move"]
    assert [(m["shoal.source"], m["shoal.reason"]) for m in moves] == [
        ("a", "drained"),
        ("b", "lost"),
    ]


def test_a_call_that_finds_no_replica_shows_its_wait(traced):
    with traced() as (fronts, collector):
        fronts.backend.refusal = Unavailable("no replica was ready")
        fronts.refusal(503, prompt="a")

    assert [span.name for span in collector.children(*collector.calls)] == ["queue"]


def test_a_failure_is_named_and_quotes_nobody(traced):
    with traced(backend=ScriptedBackend(ending=ShoalError(SECRET))) as (fronts, collector):
        fronts.http.headers.update({"traceparent": SECRET})
        fronts.refusal(prompt="a", temperature=SECRET)
        fronts.http.headers.update({"traceparent": TRACEPARENT, "tracestate": SECRET})
        fronts.refusal(404, prompt="a", model=SECRET)
        fronts.refusal(500, prompt="a")

    statuses = {attributes(call)["error.type"]: call.status.code for call in collector.calls}
    assert statuses == {"INVALID_ARGUMENT": 0, "NOT_FOUND": 0, "INTERNAL": 2}
    assert "temperature" in [attributes(call).get("shoal.field") for call in collector.calls]
    assert not [e for e in collector.exports if SECRET.encode() in e.SerializeToString()]


def test_the_sampler_and_the_caller_decide(traced):
    sampler = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}
    with traced(variables=sampler) as (fronts, collector):
        for headers in ({}, {"traceparent": TRACEPARENT[:-1] + "0"}, {"traceparent": TRACEPARENT}):
            fronts.http.post("/v1/completions", json={"prompt": "a"}, headers=headers)

    assert len(collector.calls) == 1
    assert [line.get("trace_id") for line in fronts.log] == [None, None, TRACE_ID]


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"OTEL_SERVICE_NAME": "chat"}, None),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, None),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, None),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "zipkin"}, "OTEL_TRACES_EXPORTER"),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"}, "PROTOCOL"),
        (ENDPOINT | {"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size"),
    ],
)
def test_tracing_stays_off(variables, warning, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    notices = []
    assert start_tracing("gateway-1", notices.append) is None
    assert [warning in notice for notice in notices] == [True] * bool(warning)


def test_vllms_flag_sets_the_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    load_config(Config, flags={"model": "m", "--otlp-traces-endpoint": "grpc://jaeger:4317"})
    assert trace_variables() == {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "grpc://jaeger:4317",
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc",
    }


DEAD_COLLECTOR = """
import json, os, sys, threading, time

import shoal.cluster.api.servers
from shoal.cluster.api.telemetry.record import Record
from shoal.cluster.api.telemetry.tracing import PROTOCOLS, start_tracing

assert start_tracing("off", print) is None
assert not [name for name in sys.modules if name.startswith("opentelemetry")]

os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=sys.argv[1], OTEL_EXPORTER_OTLP_TIMEOUT="3600")
os.environ.update(OTEL_BSP_MAX_QUEUE_SIZE="8", OTEL_BSP_MAX_EXPORT_BATCH_SIZE="2")
notices = {protocol: [] for protocol in PROTOCOLS}
for protocol in PROTOCOLS:
    os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
    tracing = start_tracing("on", notices[protocol].append)
    while not notices[protocol]:
        for _ in range(50):
            tracing.trace(Record("http", "/tokenize"), time.monotonic())
        time.sleep(0.01)
    tracing.close()
print(json.dumps(notices))
"""


def test_off_imports_nothing_and_a_silent_collector_holds_up_neither_calls_nor_the_exit():
    """In a process of its own, since an exporter that is given up on may go on waiting."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        command = [sys.executable, "-P", "-c", DEAD_COLLECTOR]
        command.append(f"http://127.0.0.1:{silent.getsockname()[1]}")
        output = subprocess.check_output(
            command, env=os.environ | {"no_proxy": "127.0.0.1"}, timeout=300
        )
    for [notice] in json.loads(output).values():
        assert notice.startswith("WARNING: traces may be lost")
