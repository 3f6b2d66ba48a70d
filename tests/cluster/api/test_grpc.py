import json
import math
import pickle
import subprocess

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from shoal.cluster import status
from shoal.cluster.api.rpc.options import options_from_proto, options_to_proto
from shoal.cluster.api.rpc.servicer import Servicer
from shoal.engine.errors import InvalidRequest, Overloaded
from shoal.engine.options.model import Options
from shoal.protos import generation_pb2 as pb
from shoal.protos.generate import stale_stubs
from tests.cluster.api.backends import REPLICA
from tests.cluster.api.fronts import HELLO, ROOT, program, rpc_error, run, wait_for

SERVICE = "shoal.v1.GenerationService"


def request(prompt="Hello", fields=None, **options):
    return pb.GenerateRequest(prompt=prompt, options=options, **(fields or {}))


def test_the_stubs_are_current():
    assert not stale_stubs(), "run python -m shoal.protos.generate"


def test_the_contract_passes_buf_lint():
    subprocess.run([program("buf"), "lint"], cwd=ROOT, check=True, timeout=60)


def test_the_contract_has_every_option_and_every_status_field():
    spellings = {"stop", "negative_prompt", "early_stopping_never", "cleared"}
    assert {*pb.GenerationOptions.DESCRIPTOR.fields_by_name} == {*Options.model_fields, *spellings}
    for model, message in [
        (status.ClusterStatus, pb.GetStatusResponse),
        (status.RouterStatus, pb.RouterStatus),
        (status.ReplicaStatus, pb.ReplicaStatus),
        (status.RankStatus, pb.RankStatus),
    ]:
        assert {*message.DESCRIPTOR.fields_by_name} == {*model.model_fields}


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 0.7, "top_k": 0, "do_sample": False, "seed": -3, "eos_token_id": 2},
        {"bad_words_ids": [[1, 2], [3]], "sequence_bias": {(1, 2): -math.inf}},
        {"logit_bias": {4: 1.5}, "exponential_decay_length_penalty": (0, 1.5)},
        {"early_stopping": "never", "watermarking_config": {}},
        {"early_stopping": True, "watermarking_config": {"ngram_len": 3, "keys": [1, 2]}},
        {"structured_output": {"json_schema": {"properties": {"b": {}, "a": {}}}}},
        {"structured_output": {"choice": ["a"]}, "stopping_criteria": ["x"]},
        {"logits_processors": [{"name": "x", "args": {"a": [1, None]}}]},
        {"suppress_tokens": [], "eos_token_id": [], "logit_bias": {}, "logits_processors": []},
    ],
)
def test_options_survive_the_wire(values):
    options = Options.parse(values)
    sent = pb.GenerationOptions.FromString(options_to_proto(options).SerializeToString())
    assert Options.parse(options_from_proto(sent)) == options


def test_grpc_is_greedy_by_default_and_agrees_with_http(tiny):
    reply = tiny.stub.Generate(request(max_new_tokens=20, logprobs=2, prompt_logprobs=0))
    body = {"prompt": "Hello", "max_tokens": 20, "temperature": 0, "logprobs": 2, "echo": True}
    (expected,) = tiny.complete(**body, return_token_ids=True)["choices"]
    (choice,) = reply.choices
    assert ("Hello" + choice.text, choice.token_ids) == (expected["text"], expected["token_ids"])
    scored = [*choice.prompt_logprobs, *choice.logprobs]
    values = [entry.logprob if entry.HasField("logprob") else None for entry in scored]
    assert values == expected["logprobs"]["token_logprobs"]
    assert [entry.token for entry in scored] == expected["logprobs"]["tokens"]
    assert len(choice.logprobs[0].top_logprobs) == 2
    assert reply.usage.total_tokens == len(scored)


def test_the_seed_of_a_reply_repeats_it_and_a_stream_joins_up_to_it(tiny):
    options = {"temperature": 2, "max_new_tokens": 30, "num_return_sequences": 3}
    whole = tiny.stub.Generate(request(**options))
    replies = list(tiny.stub.GenerateStream(request(**options, seed=whole.seed)))
    assert len({choice.text for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [c for reply in replies for c in reply.choices if c.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert (parts[-1].finish_reason, parts[-1].text_offset) == (
            choice.finish_reason,
            len(choice.text),
        )
    assert [reply.HasField("usage") for reply in replies] == [False] * (len(replies) - 1) + [True]
    assert replies[-1].usage.completion_tokens == whole.usage.completion_tokens


def test_a_resumed_stream_sends_exactly_the_rest(tiny):
    options = {"temperature": 1, "max_new_tokens": 40, "seed": 7, "ignore_eos": True}
    whole = tiny.stub.Generate(request(**options)).choices[0]
    progress = {"token_ids": whole.token_ids[:20], "text_offset": 5}
    rest = tiny.stub.Generate(request(fields={"resume": {"choices": [progress]}}, **options))
    assert rest.choices[0].token_ids == whole.token_ids[20:]
    assert rest.choices[0].text == whole.text[5:]
    assert rest.usage.completion_tokens == 40

    ended = {"resume": {"choices": [{"token_ids": whole.token_ids, "finished": True}]}}
    (last,) = tiny.stub.GenerateStream(request(fields=ended, **options))
    assert (list(last.choices), last.usage.completion_tokens) == ([], 40)


def test_stop_and_stop_strings_both_apply(serve):
    fronts = serve()
    fronts.stub.Generate(request(stop=["a"], stop_strings=["b"]))
    assert fronts.backend.submitted[0].options.stop_strings == ["a", "b"]


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (pb.GenerateRequest(), "exactly one"),
        (request(fields={"token_ids": [1]}), "exactly one"),
        (request(""), "empty"),
        (pb.GenerateRequest(token_ids=[259]), "259"),
        (request(temperature=math.nan), "temperature"),
        (request(max_new_tokens=-1), "max_new_tokens"),
        (request(logit_bias={3: math.inf}), "logit_bias"),
        (request(structured_output={"json_schema": "{"}), "json_schema"),
        (request(fields={"timeout_s": math.nan}), "timeout_s"),
        (request(fields={"tools": [{"name": "f"}]}), "tools"),
        (request(fields={"resume": {}}, do_sample=True), "seed"),
        (request(fields={"resume": {"choices": [{}, {}]}}), "resume"),
        (request(fields={"resume": {"choices": [{"token_ids": [999]}]}}), "999"),
        (pb.GenerateRequest(messages=[{"content": "a"}]), "messages.0.role"),
    ],
)
def test_a_bad_request_is_refused_by_name(tiny, message, named):
    for method in (tiny.stub.Generate, tiny.stub.GenerateStream):
        code, details = rpc_error(method, message)
        assert code == "INVALID_ARGUMENT"
        assert named in details


def test_unknown_fields_and_broken_messages_are_invalid(tiny):
    field_999 = b"\xb8\x3e\x01"
    nested = request()
    nested.options.MergeFromString(field_999)
    send = tiny.channel.unary_unary(f"/{SERVICE}/Generate")
    for data in (request().SerializeToString() + field_999, nested.SerializeToString()):
        code, details = rpc_error(send, data)
        assert (code, "number 999" in details) == ("INVALID_ARGUMENT", True)
    assert rpc_error(send, b"\x0a\x05a")[0] == "INVALID_ARGUMENT"


def test_errors_keep_their_codes(serve):
    fronts = serve()
    assert rpc_error(fronts.stub.Generate, request(fields={"model": "other"}))[0] == "NOT_FOUND"
    fronts.backend.refusal = Overloaded("the queue is full")
    expected = ("RESOURCE_EXHAUSTED", "the queue is full")
    assert rpc_error(fronts.stub.GenerateStream, request()) == expected


def test_tokenizing_and_status(tiny):
    tokens = tiny.stub.Tokenize(pb.TokenizeRequest(prompt="né"))
    assert (tokens.count, tokens.max_model_len) == (3, 2048)
    assert tiny.stub.Detokenize(pb.DetokenizeRequest(token_ids=tokens.token_ids)).text == "né"
    chat = tiny.stub.Tokenize(pb.TokenizeRequest(messages=HELLO))
    assert chat.token_ids == tiny.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    (replica,) = tiny.stub.GetStatus(pb.GetStatusRequest()).replicas
    assert (replica.id, replica.total_blocks, replica.ranks[0].device) == (REPLICA, 512, "cpu")


def test_health_follows_the_backend(serve):
    fronts = serve()
    health = HealthStub(fronts.channel)
    watch = health.Watch(HealthCheckRequest(service=SERVICE), timeout=30)
    assert next(watch).status == HealthCheckResponse.SERVING
    fronts.backend.stop_admitting()
    assert next(watch).status == HealthCheckResponse.NOT_SERVING
    assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.NOT_SERVING
    assert rpc_error(health.Check, HealthCheckRequest(service="other"))[0] == "NOT_FOUND"
    assert [fronts.http.get(path).status_code for path in ("/health", "/live")] == [503, 200]
    watch.cancel()


def test_the_servicer_needs_only_what_serves_proxy_gives_it(serve):
    class Context:
        def invocation_metadata(self):
            return [("x-request-id", "mine")]

        def set_code(self, code):
            self.code = code.name

        def set_details(self, details):
            self.details = details

        def set_trailing_metadata(self, metadata):
            self.trailers = metadata

    servicer, context = Servicer(serve().service), Context()
    reply = run(servicer.Generate(pickle.loads(pickle.dumps(request())), context))
    assert (reply.choices[0].text, reply.request_id) == ("Hello there", "mine")
    with pytest.raises(InvalidRequest):
        run(servicer.Generate(request(top_p=2), context))
    assert (context.code, context.details[:5]) == ("INVALID_ARGUMENT", "top_p")


def test_grpcurl_finds_its_way_by_reflection(serve):
    fronts = serve(api_key="secret")

    def grpcurl(method, body=None, key="secret"):
        flags = ["-plaintext", "-H", f"authorization: Bearer {key}"]
        flags += ["-d", json.dumps(body)] if body else []
        command = [program("grpcurl"), *flags, fronts.address, method]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert {SERVICE, "grpc.health.v1.Health"} <= set(grpcurl("list").stdout.split())
    assert "Unauthenticated" in grpcurl("list", key="wrong").stderr
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check").stdout
    body = {"messages": HELLO, "options": {"max_new_tokens": 8, "stop": ["x"]}}
    (choice,) = json.loads(grpcurl(f"{SERVICE}/Generate", body).stdout)["choices"]
    assert choice["text"] == "Hello there"
    assert "FINISH_REASON_STOP" in choice.values()
    assert "usage" in grpcurl(f"{SERVICE}/GenerateStream", body).stdout
    wait_for(lambda: fronts.service.active == 0)
