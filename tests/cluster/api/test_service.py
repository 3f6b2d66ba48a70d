"""What both fronts share: defaults, names, cancelling, errors, the log and the metrics."""

import json
import socket

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import GenerationConfig

from shoal.cluster.api.model import ServedModel
from shoal.cluster.api.model_table import Listing
from shoal.cluster.api.openai.bodies import CompletionBody
from shoal.cluster.api.prepare import prepare
from shoal.cluster.api.quotas import Quotas
from shoal.cluster.api.rpc.requests import generate_call
from shoal.cluster.api.telemetry.metrics import GatewayMetrics
from shoal.cluster.client import Client
from shoal.engine.errors import Overloaded, SetupError, Unavailable
from shoal.protos import generation_pb2 as pb
from tests.cluster.api.backends import REPLICA, ScriptedBackend
from tests.cluster.api.fronts import HELLO, ROOT, Settings, rpc_error, wait_for
from tests.models import EOS

ENDLESS = {"max_new_tokens": 2000, "ignore_eos": True, "num_return_sequences": 3}


def checkpoint_with(folder, source, **generation_config):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).symlink_to(f"{source}/{name}")
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return str(folder)


def options_on_both(fronts, **options):
    fronts.complete(prompt="a", **options)
    fronts.stub.Generate(pb.GenerateRequest(prompt="a", options=options))
    return [request.options for request in fronts.backend.submitted[-2:]]


def test_an_option_comes_from_the_request_then_the_defaults_then_the_checkpoint(
    serve, tiny_llama, tmp_path
):
    saved = {"top_k": 3, "top_p": 0.3, "min_p": 0.3, "pad_token_id": -1, "chat_format": "ours"}
    model = checkpoint_with(tmp_path, tiny_llama, **saved)
    GenerationConfig(do_sample=True, top_k=2, top_p=0.2).save_pretrained(tmp_path / "saved")
    fronts = serve(model=model, generation_defaults=str(tmp_path / "saved"))
    http, grpc = options_on_both(fronts, top_k=1)
    for options in (http, grpc):
        assert (options.top_k, options.top_p, options.min_p) == (1, 0.2, 0.3)
        assert (options.eos_token_id, options.samples) == ([EOS], True)
    assert (http.max_new_tokens, grpc.max_new_tokens) == (16, None)


@pytest.mark.parametrize(
    ("checkpoint", "request_options", "http_samples", "grpc_samples"),
    [
        ({}, {}, True, False),
        ({}, {"temperature": 0.5}, True, True),
        ({}, {"temperature": 0.5, "do_sample": False}, False, False),
        ({"temperature": 0.5}, {}, True, False),
        ({"do_sample": False}, {"temperature": 0.5}, True, True),
        ({"do_sample": True}, {"temperature": 0}, False, False),
    ],
)
def test_who_samples(tiny_llama, tmp_path, checkpoint, request_options, http_samples, grpc_samples):
    settings = Settings(model=checkpoint_with(tmp_path, tiny_llama, **checkpoint))
    listing = Listing("a", ServedModel.load(settings), ScriptedBackend())
    calls = [
        CompletionBody(prompt="a", **request_options).to_call(settings.limits),
        generate_call(pb.GenerateRequest(prompt="a", options=request_options), settings.limits),
    ]
    samples = [prepare(call, listing, settings.limits).options.samples for call in calls]
    assert samples == [http_samples, grpc_samples]


def test_defaults_that_cannot_work_fail_at_start(serve, tiny_llama, tmp_path):
    with pytest.raises(SetupError, match="did you mean 'temperature'"):
        serve(generation_defaults={"temprature": 1})
    model = checkpoint_with(tmp_path, tiny_llama, penalty_alpha=0.6)
    with pytest.raises(SetupError, match="penalty_alpha"):
        serve(model=model)
    assert serve(model=model, generation_defaults={"penalty_alpha": 0}).complete(prompt="a")


@pytest.mark.parametrize(
    ("defaults", "fault"),
    [
        ({"assistant_model": "smal"}, "'smal' is not in assistant_models"),
        ({"assistant_early_exit": 1}, "is for Python"),
        ({"logits_processors": ["shout"]}, "'shout' is not registered"),
        ({"suppress_tokens": [10**6]}, "outside the vocabulary"),
    ],
)
def test_defaults_that_would_refuse_every_request_fail_at_start(tiny_llama, defaults, fault):
    with pytest.raises(SetupError, match=f"generation_defaults: .*{fault}"):
        ServedModel.load(Settings(model=tiny_llama, generation_defaults=defaults))


@pytest.mark.parametrize(
    ("saved", "read"), [([7, -1, 10**6], [7, EOS]), (-1, [EOS]), (10**6, [EOS])]
)
def test_a_checkpoints_eos_ids_that_cannot_occur_are_dropped(tiny_llama, tmp_path, saved, read):
    settings = Settings(model=checkpoint_with(tmp_path, tiny_llama, eos_token_id=saved))
    assert ServedModel.load(settings).defaults.saved.eos_token_id == read


def test_an_empty_list_switches_a_default_off(serve):
    fronts = serve(generation_defaults={"suppress_tokens": [5], "stop": "a", "stop_strings": "b"})
    fronts.complete(prompt="a", suppress_tokens=[])
    with Client(fronts.address) as client:
        client.generate("a", suppress_tokens=[])
        client.generate("a", stop=[])
    options = [
        (r.options.suppress_tokens, r.options.stop_strings) for r in fronts.backend.submitted
    ]
    assert options == [([], ["a", "b"]), ([], ["a", "b"]), ([5], [])]
    for wrong in ({"cleared": ["top_k"]}, {"cleared": ["stop"], "stop": ["a"]}):
        with pytest.raises(grpc.RpcError, match="cleared"):
            fronts.stub.Generate(pb.GenerateRequest(prompt="a", options=wrong))


def test_each_sampled_choice_ends_with_the_seed_that_repeats_it(tiny):
    choices = tiny.complete(prompt=["a", "a"], temperature=1)["choices"]
    assert choices[0]["seed"] != choices[1]["seed"]
    again = tiny.complete(prompt="a", temperature=1, seed=choices[1]["seed"])["choices"]
    assert again[0]["text"] == choices[1]["text"]


def test_a_gateway_shares_its_present_queue_unscraped(serve, monkeypatch):
    fronts = serve()
    monkeypatch.setattr(ScriptedBackend, "queued", 3)
    shared = {family.name: family for family in fronts.service.metrics.snapshot()}
    assert shared["shoal_queued_requests"].samples[0].value == 3


def test_a_checkpoint_with_no_tokenizer_takes_token_ids(serve, tiny_llama, tmp_path):
    (tmp_path / "config.json").symlink_to(f"{tiny_llama}/config.json")
    fronts = serve(model=str(tmp_path))
    assert fronts.complete(prompt=[5])["usage"]["prompt_tokens"] == 1
    assert fronts.backend.submitted[0].options.eos_token_id == [EOS]
    assert "no tokenizer" in fronts.refusal(prompt="a")


def test_a_call_goes_to_the_model_that_it_names(serve):
    other = serve(ScriptedBackend(["B"]), served_model_name="b", generation_defaults={"top_k": 2})
    fronts = serve(ScriptedBackend(["A"]), served_model_name="a", beside=[other])
    assert [model.id for model in fronts.openai.models.list()] == ["a", "b"]
    for name in "a", "b":
        over_http = fronts.complete(prompt="x", model=name)
        over_grpc = fronts.stub.Generate(pb.GenerateRequest(prompt="x", model=name))
        assert (over_http["model"], over_http["choices"][0]["text"]) == (name, name.upper())
        assert (over_grpc.model, over_grpc.choices[0].text) == (name, name.upper())
    assert [request.options.top_k for request in fronts.backend.submitted] == [None, None]
    assert [request.options.top_k for request in other.backend.submitted] == [2, 2]
    assert "only 'a', 'b'" in fronts.refusal(404, prompt="x", model="c")


def test_names_and_routes(serve):
    fronts = serve(served_model_name=["org/a", "b"])
    assert [model.id for model in fronts.openai.models.list()] == ["org/a", "b"]
    card = fronts.openai.models.retrieve("org/a")
    assert (card.max_model_len, card.root) == (2048, fronts.settings.model)
    assert [fronts.complete(prompt="a", model=m)["model"] for m in (None, "b")] == ["org/a", "b"]
    assert "'org/a', 'b'" in fronts.refusal(404, prompt="a", model="c")
    assert fronts.http.get("/v1/audio").json()["error"]["type"] == "not_found_error"
    wrong = fronts.http.get("/v1/completions")
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "POST")
    assert fronts.http.post("/replicas/other/drain").status_code == 404
    tokens = fronts.http.post("/tokenize", json={"prompt": "né", "return_token_strs": True}).json()
    assert (tokens["count"], tokens["max_model_len"], tokens["token_strs"][0]) == (3, 2048, "n")
    assert fronts.http.post("/detokenize", json={"tokens": tokens["tokens"]}).json() == {
        "prompt": "né"
    }
    assert fronts.http.get("/tokenizer_info").json()["eos_token"] == "</s>"
    assert fronts.http.post("/detokenize", json={"tokens": [2**70]}).status_code == 400


def test_overload_is_429_with_retry_after_even_for_a_stream(serve):
    fronts = serve()
    fronts.backend.refusal = Overloaded("the queue is full")
    reply = fronts.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")


def test_a_failure_in_a_stream_ends_it_with_an_error_event(serve):
    *events, last = serve(ScriptedBackend(["a\u2028"], Unavailable("gone"))).events(prompt="a")
    assert events[0]["choices"][0]["text"] == "a\u2028"
    assert (last["error"]["message"], last["error"]["code"]) == ("gone", "unavailable")


def test_a_fault_of_ours_tells_the_client_nothing_but_the_request_id(serve):
    fronts = serve()
    fronts.backend.refusal = RuntimeError("a private detail")
    message = fronts.refusal(500, prompt="a", request_id="mine")
    code, details = rpc_error(fronts.stub.Generate, pb.GenerateRequest(prompt="a"))
    assert (code, "mine" in message, "private" in message + details) == ("INTERNAL", True, False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("output", [[], ["a" * 2**16] * 400], ids=["queued", "mid-write"])
def test_hanging_up_cancels_the_request(serve, stream, output):
    fronts = serve(ScriptedBackend(output, ending=None))
    body = json.dumps({"prompt": "a", "stream": stream})
    with socket.create_connection(("127.0.0.1", fronts.port)) as client:
        head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_for(lambda: fronts.backend.streams)
        assert fronts.http.get("/live").is_success
    wait_for(lambda: fronts.log)

    send = fronts.stub.GenerateStream if stream else fronts.stub.Generate.future
    call = send(pb.GenerateRequest(prompt="a"))
    wait_for(lambda: fronts.backend.streams)
    call.cancel()
    wait_for(lambda: len(fronts.log) == 2)
    wait_for(lambda: not fronts.backend.streams)
    assert [line["code"] for line in fronts.log] == ["CANCELLED"] * 2
    assert fronts.service.active == 0


def test_hanging_up_in_the_middle_of_a_write_cancels_the_request(serve):
    fronts = serve(ScriptedBackend(["a" * 2**20] * 32, ending=None))  # more than sockets buffer
    with fronts.http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True}) as got:
        next(got.iter_bytes())
    call = fronts.stub.GenerateStream(pb.GenerateRequest(prompt="a"))
    call.initial_metadata()
    call.cancel()
    wait_for(lambda: len(fronts.log) == 2)
    assert [line["code"] for line in fronts.log] == ["CANCELLED"] * 2
    wait_for(lambda: not fronts.backend.streams)


def test_hanging_up_in_decode_returns_every_block(tiny):
    before = tiny.backend.engine.loop.stats().generated_tokens
    body = {"prompt": "a", "stream": True, **ENDLESS}
    with tiny.http.stream("POST", "/v1/completions", json=body) as reply:
        next(reply.iter_lines())
    call = tiny.stub.GenerateStream(pb.GenerateRequest(prompt="a", options=ENDLESS))
    next(call)
    call.cancel()
    wait_for(lambda: tiny.backend.at_rest)
    assert tiny.backend.engine.loop.stats().generated_tokens - before < 6000


def test_deadlines_come_from_the_call_or_the_request(serve):
    fronts = serve(ScriptedBackend(ending=None))
    for fields, timeout in [({}, 0.2), ({"timeout_s": 0.05}, None)]:
        message = pb.GenerateRequest(prompt="a", **fields)
        assert rpc_error(fronts.stub.Generate, message, timeout=timeout)[0] == "DEADLINE_EXCEEDED"
        wait_for(lambda: not fronts.backend.streams)


def test_each_request_has_one_log_line_under_the_id_that_the_client_sees(serve):
    fronts = serve()
    body = {"messages": [{"role": "user", "content": "private"}]}
    mine = fronts.http.post("/v1/chat/completions", json=body, headers={"x-request-id": "mine"})
    made = fronts.http.post("/v1/completions", json={"prompt": "a", "private": 1})
    fronts.backend.loaded.clear()
    assert fronts.http.get("/health").is_error
    reply, call = fronts.stub.Generate.with_call(pb.GenerateRequest(messages=HELLO))
    wait_for(lambda: len(fronts.log) == 3)
    assert (mine.headers["x-request-id"], mine.json()["id"]) == ("mine", "chatcmpl-mine")
    assert ("x-request-id", reply.request_id) in call.trailing_metadata()
    assert [(line["request_id"], line["code"]) for line in fronts.log] == [
        ("mine", "OK"),
        (made.headers["x-request-id"], "INVALID_ARGUMENT"),
        (reply.request_id, "OK"),
    ]
    assert (fronts.log[2]["completion_tokens"], fronts.log[2]["seed"]) == (2, reply.seed)
    assert "private" not in json.dumps(fronts.log)

    verbose = serve(log_prompts=True)
    verbose.complete(prompt="private\n")
    wait_for(lambda: verbose.log)
    assert verbose.log[0]["prompt"] == "private\n"


def test_metrics_count_requests_and_name_their_owners(serve, tiny):
    async def peer():
        return GatewayMetrics("other", Quotas({})).snapshot()

    fronts = serve(tiny.backend)
    fronts.service._peer_metrics = peer
    fronts.complete(prompt="abc", max_tokens=5, ignore_eos=True)
    fronts.refusal(prompt="")
    families = list(text_string_to_metric_families(fronts.http.get("/metrics").text))
    samples = [sample for family in families for sample in family.samples]
    assert len({family.name for family in families}) == len(families)
    assert {s.labels["owner"] for s in samples} == {"gateway", "other", "router", REPLICA}

    def value(name, **labels):
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    assert value("shoal_prompt_tokens_total") == 3
    assert value("shoal_generated_tokens_total") == 5
    assert value("shoal_time_to_first_token_seconds_count") == 1
    assert value("shoal_queue_time_seconds_count") == 1
    assert value("shoal_inter_token_seconds_count") == 4
    assert value("shoal_refusals_total", reason="invalid") == 1
    assert value("shoal_requests_total", route="/v1/completions", code="OK") == 1
    assert value("shoal_kv_blocks", owner=REPLICA) == 512
    documented = (ROOT / "docs" / "monitoring.md").read_text()
    assert [f.name for f in families if f"`{f.name}" not in documented] == []
