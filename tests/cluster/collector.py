"""An OTLP receiver on loopback, for either protocol."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as pb_grpc

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"


def attributes(message):
    def plain(value):
        kind = value.WhichOneof("value")
        held = getattr(value, kind)
        return [*map(plain, held.values)] if kind == "array_value" else held

    return {pair.key: plain(pair.value) for pair in message.attributes}


class Collector(pb_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports, self.headers, self.variables = [], {}, {}

    def Export(self, request, context):
        self.take(request, context.invocation_metadata())
        return pb.ExportTraceServiceResponse()

    def take(self, request, headers):
        self.headers = {name.lower(): value for name, value in headers}
        self.exports += request.resource_spans

    @property
    def spans(self):
        return [s for export in self.exports for scope in export.scope_spans for s in scope.spans]

    @property
    def calls(self):
        return [span for span in self.spans if span.kind == span.SPAN_KIND_SERVER]

    def children(self, call):
        own = [span for span in self.spans if span.parent_span_id == call.span_id]
        return sorted(own, key=lambda span: (span.start_time_unix_nano, span.end_time_unix_nano))


@contextmanager
def collecting(protocol="http/protobuf"):
    """The collector's `variables` send a process's traces to it."""
    collector = Collector()
    with (_over_grpc if protocol == "grpc" else _over_http)(collector) as port:
        collector.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "no_proxy": "127.0.0.1",
        }
        yield collector


@contextmanager
def _over_grpc(collector):
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        pb_grpc.add_TraceServiceServicer_to_server(collector, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield port
        finally:
            server.stop(0).wait()


@contextmanager
def _over_http(collector):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            assert self.path == "/v1/traces"
            collector.take(pb.ExportTraceServiceRequest.FromString(body), self.headers.items())
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()
