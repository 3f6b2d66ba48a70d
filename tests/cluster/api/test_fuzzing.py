"""Whatever is sent, the answer is a success or a refusal, and nothing is left running."""

import copy
from contextlib import closing

import grpc
import pytest
import schemathesis
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from shoal.cluster.api.http import openapi
from shoal.cluster.api.http.routes import ROUTES
from shoal.engine.settings import EngineSettings
from shoal.protos import generation_pb2 as pb
from tests.cluster.api.agents.samples import AGENT_BODIES
from tests.cluster.api.agents.scripts import TEMPLATE, Turns, call, thought
from tests.cluster.api.backends import EngineBackend
from tests.cluster.api.fronts import HELLO, WEATHER, Fronts, wait_for

DOCUMENT = openapi.document()
BY_PATH = {route.path: route for route in ROUTES}
REFUSALS = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND}

integers = st.integers(0, 4) | st.sampled_from([-1, 100, 258, 259, 2**31 - 1, -(2**31)])
finite = st.sampled_from([0.5, 1.0, 1.5, 0.0, -1.0, 1e-300, 1e-40, 1e30, 1e300, -1e300])
words = st.sampled_from(["a", "user", "required", "{}", '{"type": "array"}', "(", "\0"]) | st.text(
    max_size=3
)
anything = st.recursive(
    integers | finite | words | st.booleans() | st.just(10**30),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)
SCALARS = {
    FieldDescriptor.CPPTYPE_INT32: integers,
    FieldDescriptor.CPPTYPE_INT64: integers | st.sampled_from([2**63 - 1, -(2**63)]),
    FieldDescriptor.CPPTYPE_DOUBLE: finite | st.floats(),
    FieldDescriptor.CPPTYPE_BOOL: st.booleans(),
    FieldDescriptor.CPPTYPE_STRING: words,
}


def few_of(strategies):
    """Only a few fields at a time, or the first bad one would always hide the rest."""
    names = st.lists(st.sampled_from(sorted(strategies)), min_size=1, max_size=3, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({n: strategies[n] for n in chosen}))


def messages_of(descriptor):
    return few_of({field.name: values_of(field) for field in descriptor.fields})


def values_of(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(*map(values_of, field.message_type.fields), max_size=2)
    if field.type == FieldDescriptor.TYPE_BYTES:
        return st.binary(max_size=4)
    one = messages_of(field.message_type) if field.message_type else SCALARS[field.cpp_type]
    return st.lists(one, min_size=1, max_size=2) if field.is_repeated else one


@pytest.fixture(scope="module")
def small(tiny_llama):
    """Its context and limits are so small that no valid request takes long."""
    engine = EngineSettings(model=tiny_llama, threads=1, max_model_len=40, num_blocks=64)
    backend, limits = EngineBackend(engine), {"max_choices": 4, "max_beams": 4}
    with closing(backend.engine), closing(Fronts(backend, tiny_llama, limits=limits)) as fronts:
        yield fronts
        wait_for(lambda: backend.at_rest and not fronts.service.active)


@pytest.mark.parametrize("route", BY_PATH.values(), ids=BY_PATH)
def test_schemathesis_finds_no_fault(small, route):
    schema = schemathesis.openapi.from_dict(small.http.get("/openapi.json").json())
    operation, checks = schema[route.path][route.method], schemathesis.checks
    modes = [schemathesis.GenerationMode.POSITIVE, schemathesis.GenerationMode.NEGATIVE]
    cases = [operation.as_strategy(generation_mode=m) for m in modes[: 1 + bool(route.body)]]

    @settings(max_examples=15, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.one_of(cases))
    def check(case):
        case.call_and_validate(
            base_url=small.url,
            timeout=60,
            checks=[
                checks.not_a_server_error,
                checks.content_type_conformance,
                checks.response_schema_conformance,
            ],
        )

    check()


@pytest.mark.parametrize(
    ("path", "model", "base"),
    [
        ("/v1/completions", "CompletionBody", {"prompt": "ab"}),
        ("/v1/chat/completions", "ChatBody", {"messages": HELLO, "max_tokens": 4}),
        ("/v1/responses", "ResponsesBody", {"input": "ab", "max_output_tokens": 4}),
        ("/v1/messages", "MessagesBody", {"messages": HELLO, "max_tokens": 4}),
    ],
)
def test_any_value_in_any_field_of_a_body(small, path, model, base):
    names = DOCUMENT["components"]["schemas"][model]["properties"]

    @settings(max_examples=200)
    @given(few_of(dict.fromkeys(names, integers | finite | st.booleans() | anything)))
    def check(fields):
        reply = small.http.post(path, json=base | fields)
        assert reply.status_code in (200, 400, 404), reply.text
        assert "server_error" not in reply.text
        assert "api_error" not in reply.text

    check()


def places_in(value):
    """Every (container, key) of a document."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@pytest.mark.parametrize("path", AGENT_BODIES)
def test_any_value_anywhere_in_an_agents_request(serve, path):
    fronts = serve(Turns(), chat_template=TEMPLATE)
    fronts.backend.say(thought("Hm.") + "So" + call("n__edit", input="a") + call("f", a=[1]))
    assert fronts.http.post(path, json=AGENT_BODIES[path]).status_code == 200

    @settings(max_examples=250)
    @given(st.data(), anything | st.none(), st.booleans())
    def check(data, value, stream):
        body = copy.deepcopy(AGENT_BODIES[path])
        places = places_in(body)
        container, key = places[data.draw(st.integers(0, len(places) - 1))]
        container[key] = value
        reply = fronts.http.post(path, json=body | {"stream": stream})
        assert reply.status_code in (200, 400), reply.text
        assert "event: error" not in reply.text

    check()


@settings(max_examples=60)
@given(schema=anything, choice=st.sampled_from(["auto", "required"]), name=words)
def test_any_tool(small, schema, choice, name):
    parameters = {"properties": {name: schema}, "required": schema}
    tools = [WEATHER, {"function": {"name": name, "parameters": parameters}}]
    body = {"messages": HELLO, "tools": tools, "tool_choice": choice, "truncate_prompt_tokens": 8}
    assert small.http.post("/v1/chat/completions", json=body).status_code in (200, 400)


def assert_served_or_refused(fronts, data):
    send = fronts.channel.unary_stream("/shoal.v1.GenerationService/GenerateStream")
    stream = send(data, timeout=60)
    try:
        *_, last = stream
    except grpc.RpcError:
        timed_out = stream.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        allowed = stream.code() in REFUSALS or (
            timed_out and pb.GenerateRequest.FromString(data).timeout_s
        )
        assert allowed, stream.details()
    else:
        assert pb.GenerateResponse.FromString(last).HasField("usage")


@settings(max_examples=300)
@given(
    options=messages_of(pb.GenerationOptions.DESCRIPTOR),
    sample=st.booleans(),
    beams=st.integers(1, 2),
)
def test_any_grpc_options(small, options, sample, beams):
    options = {"max_new_tokens": 4, "do_sample": sample, "num_beams": beams} | options
    assert_served_or_refused(
        small, pb.GenerateRequest(prompt="ab", options=options).SerializeToString()
    )


@settings(max_examples=200)
@given(
    source=st.sampled_from([{"prompt": "ab"}, {"messages": HELLO}]),
    fields=messages_of(pb.GenerateRequest.DESCRIPTOR),
    noise=st.just(b"") | st.just(b"") | st.binary(max_size=4),
)
def test_any_grpc_request(small, source, fields, noise):
    assert_served_or_refused(
        small, pb.GenerateRequest(**source | fields).SerializeToString() + noise
    )
