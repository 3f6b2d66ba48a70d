import asyncio
import json
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from shoal.cluster.api.http.routes import ROUTES
from shoal.cluster.client import Client
from shoal.cluster.config.model import Config
from shoal.cluster.server.banner import exposure_warning
from shoal.engine.errors import SetupError, Unavailable
from shoal.protos import generation_pb2 as pb
from tests.cluster.api.backends import REPLICA
from tests.cluster.api.fronts import HELLO, WEATHER, rpc_error, run, wait_for, write_certificate


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def test_only_health_and_liveness_are_open(serve):
    fronts = serve(api_key="first-secret,second-secret")
    paths = [(r.method, r.path) for r in ROUTES] + [("GET", "/openapi.json"), ("GET", "/absent")]
    for headers in (
        {},
        {"authorization": "Bearer wrong-secret"},
        {"authorization": b"Bearer \xff"},
    ):
        opened = [
            p for m, p in paths if fronts.http.request(m, p, headers=headers).status_code != 401
        ]
        assert opened == ["/health", "/live"]
    for headers in ({"authorization": "bearer first-secret"}, {"x-api-key": "second-secret"}):
        assert fronts.http.get("/v1/models", headers=headers).status_code == 200

    for method in pb.DESCRIPTOR.services_by_name["GenerationService"].methods:
        message = getattr(pb, method.input_type.name)()
        assert rpc_error(getattr(fronts.stub, method.name), message)[0] == "UNAUTHENTICATED"
    assert HealthStub(fronts.channel).Check(HealthCheckRequest()).status
    with Client(fronts.address, api_key="second-secret") as client:
        assert client.generate("a").choices
    wait_for(lambda: fronts.log[-1]["code"] == "OK")
    served = [line["tenant"] for line in fronts.log if line["code"] == "OK"]
    assert served == ["key-1", "key-2", "key-2"]
    assert "-secret" not in json.dumps(fronts.log) + repr(fronts.settings)


def test_each_kind_of_key_opens_its_own_routes(serve):
    fronts = serve(api_key="api", admin_key="admin", metrics_key="metrics")

    def keys_for(method, path):
        return [
            key
            for key in ("api", "admin", "metrics")
            if fronts.http.request(method, path, headers={"x-api-key": key}).is_success
        ]

    assert keys_for("GET", "/status") == ["api", "admin"]
    assert keys_for("GET", "/metrics") == ["api", "admin", "metrics"]
    assert keys_for("POST", f"/replicas/{REPLICA}/drain") == ["admin"]
    assert fronts.backend.drained == [REPLICA]


def test_listening_beyond_loopback_with_no_key_warns():
    assert "NO API KEY" in exposure_warning(Config(model="m", host="0.0.0.0"))
    for quiet in ({}, {"host": "::1"}, {"host": "localhost"}, {"host": "::", "api_key": "k"}):
        assert exposure_warning(Config(model="m", **quiet)) is None


def test_tls_covers_both_protocols(serve, tmp_path):
    cert_file, key_file = write_certificate(tmp_path)
    fronts = serve(tls_cert=cert_file, tls_key=key_file)
    assert fronts.http.get(f"https://127.0.0.1:{fronts.port}/health").status_code == 200
    with pytest.raises(httpx.TransportError):
        fronts.http.get("/health")
    with Client(fronts.address, tls=cert_file) as client:
        assert client.generate("a").choices[0].text == "Hello there"
    with Client(fronts.address) as client, pytest.raises(Unavailable):
        client.generate("a")
    with pytest.raises(SetupError, match="PEM"):
        serve(tls_cert=key_file, tls_key=cert_file)


@pytest.mark.parametrize(("setting", "protocol"), [("port", "HTTP"), ("grpc_port", "gRPC")])
def test_a_taken_port_is_one_clear_line(serve, setting, protocol):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SetupError, match=f"{protocol} on 127.0.0.1:{port}: Address already"):
            serve(**{setting: port})


def test_cors_is_off_unless_configured(serve):
    def allowed(fronts, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        reply = fronts.http.options("/v1/completions", headers=headers)
        return reply.headers.get("access-control-allow-origin")

    configured = serve(cors_origins=["https://app.test"], api_key="k")
    assert allowed(serve(), "https://app.test") is None
    assert allowed(configured, "https://app.test") == "https://app.test"
    assert allowed(configured, "https://other.test") is None


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"prompt": ["a"] * 513}, "max_prompts"),
        ({"prompt": "a" * (2**22 + 1)}, "max_prompt_chars"),
        ({"prompt": ["a"] * 100, "n": 100}, "max_sequences"),
        ({"messages": HELLO * 16385}, "max_messages"),
        ({"n": 9, "watermarking_config": {}}, "max_watermarked"),
        ({"n": 129}, "max_choices"),
        ({"num_beams": 65}, "max_beams"),
        ({"logprobs": 101}, "max_logprobs"),
        ({"prompt": "a" * 2000, "echo": True, "logprobs": 20, "n": 128}, "max_prompt_logprobs"),
        ({"stop": ["a"] * 65}, "max_stop_strings"),
        ({"stop": "a" * 1025}, "max_stop_length"),
        ({"bad_words": ["a"] * 4097}, "max_bad_words"),
        ({"bad_words_ids": [[1, 2]] * 2**18}, "max_option_items"),
        ({"bad_words": ["a" * 1000] * 140}, "max_option_items"),
        ({"prompt": ["a"] * 512, "bad_words_ids": [[5]] * 20000}, "max_body_size"),
        ({"stopping_criteria": ["a"] * 17}, "max_plugins"),
        ({"guided_json": {"description": "a" * 2**20}}, "max_schema_size"),
        ({"guided_json": nested(400)}, "max_schema_depth"),
        ({"messages": HELLO, "tools": [WEATHER] * 513}, "max_tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_limit(tiny, body, limit):
    assert f"limits.{limit}" in tiny.refusal(
        **body if "messages" in body else {"prompt": "a"} | body
    )


def test_a_body_over_the_limit_is_refused_declared_or_not(serve):
    fronts = serve(limits={"max_body_size": "1 kB"})
    assert "limits.max_body_size" in fronts.refusal(413, prompt="a" * 1000)
    assert fronts.http.post("/tokenize", content=iter([b" " * 600] * 2)).status_code == 413
    code, details = rpc_error(fronts.stub.Generate, pb.GenerateRequest(prompt="a" * 1000))
    assert (code, "limits.max_body_size" in details) == ("INVALID_ARGUMENT", True)


def test_endless_headers_are_cut_off(serve):
    with socket.create_connection(("127.0.0.1", serve().port), timeout=30) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nlong: ".ljust(2**16 + 1, b"a"))
        assert b"over the limit" in client.makefile("rb").read()


HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
UNFINISHED = b"POST /tokenize HTTP/1.1\r\ncontent-length: 9\r\n\r\n"


@pytest.mark.parametrize(
    ("first", "then", "statuses"),
    [
        (b"", b"", []),
        (b"", HEALTH[:-2], [b"408"]),
        (HEALTH, HEALTH[:-2], [b"200", b"408"]),
        (HEALTH, b"\r\n", [b"200"]),
        (UNFINISHED, b"{", [b"400"]),
    ],
)
def test_a_request_that_never_ends_is_cut_off(serve, monkeypatch, first, then, statuses):
    monkeypatch.setattr("shoal.cluster.api.servers._KEEP_ALIVE_S", 0.5)
    monkeypatch.setattr("shoal.cluster.api.http.exchange._BODY_S", 0.05)
    with socket.create_connection(("127.0.0.1", serve().port), timeout=30) as client:
        client.sendall(first)
        answer = client.recv(4096) if first else b""
        client.sendall(then)
        answer += client.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", answer) == statuses


def test_the_wait_for_headers_does_not_cut_a_slow_answer(serve, monkeypatch):
    monkeypatch.setattr("shoal.cluster.api.servers._KEEP_ALIVE_S", 0.3)
    fronts = serve()
    submit = fronts.backend.submit

    async def slow(*arguments):
        await asyncio.sleep(0.5)
        return await submit(*arguments)

    monkeypatch.setattr(fronts.backend, "submit", slow)
    body = b'{"prompt": "a"}'
    post = b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    with socket.create_connection(("127.0.0.1", fronts.port), timeout=30) as client:
        client.sendall(HEALTH + post)  # pipelined, so it is running when the first reply ends
        assert b"Hello there" in client.makefile("rb").read()


def test_an_offer_to_upgrade_to_http2_is_ignored(serve):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAE"}
    client = serve().http
    for _ in range(2):
        assert client.post("/tokenize", json={"prompt": "a"}, headers=offer).json()["count"] == 1


def test_tokenizing_a_huge_prompt_stalls_no_other_request(serve, monkeypatch):
    fronts, begun, release = serve(), threading.Event(), threading.Event()
    encode = fronts.model.vocabulary.encode

    def slow_if_huge(text, **settings):
        if len(text) > 1000:
            begun.set()
            assert release.wait(30)
        return encode(text, **settings)

    monkeypatch.setattr(fronts.model.vocabulary, "encode", slow_if_huge)
    with ThreadPoolExecutor() as threads:
        huge = threads.submit(fronts.refusal, prompt="a " * 150_000)
        assert begun.wait(30)
        assert fronts.events(prompt="a")
        assert fronts.complete(prompt="a", user="large, but not huge" * 999)["choices"]
        release.set()
        assert "too long" in huge.result()


@pytest.mark.parametrize(
    ("body", "work", "on_the_loop"),
    [
        ({"prompt": "a"}, "encode", True),
        ({"prompt": ["a"] * 500}, "encode", False),
        ({"prompt": "a", "bad_words": ["a"] * 500}, "encode_each", False),
        ({"prompt": [5] * 1000, "echo": True, "n": 100}, "decode", False),
        ({"messages": [{"role": "user"}] * 300}, "template", False),
    ],
)
def test_a_small_request_for_much_work_leaves_the_loop(serve, monkeypatch, body, work, on_the_loop):
    fronts, threads = serve(), set()
    owner, name = fronts.model.vocabulary, work
    if work == "template":
        owner, name = fronts.model.template, "encode"
    elif work == "decode":
        owner = owner.decoding
    original = getattr(owner, name)

    def noted(*arguments, **settings):
        threads.add(threading.current_thread())
        return original(*arguments, **settings)

    async def loop_thread():
        return threading.current_thread()

    monkeypatch.setattr(owner, name, noted)
    if "messages" in body:
        assert fronts.stub.Tokenize(pb.TokenizeRequest(**body)).count
    else:
        assert fronts.complete(**body)["choices"]
    assert {thread is run(loop_thread()) for thread in threads} == {on_the_loop}


def test_the_fronts_and_clients_import_neither_torch_nor_ray(tiny_llama):
    script = """
import sys
import shoal.cluster.client
assert not {"torch", "ray", "transformers"} & set(sys.modules)
import shoal.cluster.api.servers
from shoal.engine.chat.conversation import Chat
from shoal.engine.chat.wire import Message
from shoal.cluster.api.model import ServedModel
from shoal.cluster.config.model import Config
model = ServedModel.load(Config(model=sys.argv[1]), without_torch=True)
ids = model.template.encode(Chat([Message(role="user", content="a")]))
assert model.vocabulary.decode(ids) == "<s>user: a</s><s>assistant: "
assert not {"torch", "ray"} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tiny_llama], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
