"""A schema that is not strict is enforced as far as a grammar can go, and never refused."""

import datetime
import decimal
import json
import random
import uuid
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import AnyUrl, BaseModel, Field, SecretStr, create_model

from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import StructuredOutput
from tests.engine.chat import templates
from tests.engine.chat.chat_models import ASK, ChatModel, calling, tool
from tests.engine.chat.checks import written


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


# Each type, with a value of it.
PYDANTIC = {
    "set": (set[int], [1, 2]),
    "path": (Path, "/a b"),
    "decimal": (decimal.Decimal, "1.50"),
    "bytes": (bytes, "ab"),
    "secret": (SecretStr, "ab"),
    "url": (AnyUrl, "http://a.example/b"),
    "network": (IPv4Network, "10.0.0.0/8"),
    "uuid": (uuid.UUID, str(uuid.UUID(int=7))),
    "moment": (datetime.datetime, "2024-01-02T03:04:05Z"),
    "span": (datetime.timedelta, "PT3S"),
    "pair": (tuple[int, str], [1, "a"]),
    "by enum": (dict[Literal["a", "b"], int], {"a": 1}),
    "tagged": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}),
}
OTHERS = {
    "record": ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}),
    "lookahead": ({"type": "string", "pattern": r"^(?!\.)\w+@\w+$", "maxLength": 9}, "a@b"),
    "old tuple": ({"type": "array", "items": [{"type": "integer"}, {"type": "string"}]}, [1, "a"]),
    "old bound": ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1),
    "negation": ({"type": "string", "not": {"const": "a"}}, "b"),
    "remote": ({"$ref": "https://a.example/schema"}, 1),
    "root": ({"type": "array", "items": {"$ref": "#"}}, []),
    "both": ({"allOf": [{"type": "string"}, {"minLength": 1}]}, "ab"),
}
DIGIT = {"type": "string", "pattern": "^[0-9]$"}


def case(name):
    """The schema has a second field, whose pattern must hold whatever is given up of the first."""
    if name in OTHERS:
        schema = {"type": "object", "properties": {"a": OTHERS[name][0]}, "required": ["a"]}
    else:
        schema = create_model("Model", a=(PYDANTIC[name][0], ...)).model_json_schema()
    schema["properties"]["b"] = DIGIT
    return schema, (PYDANTIC | OTHERS)[name][1]


@pytest.fixture(scope="module", params=["hermes", "xml", "bare keys"])
def model(request):
    return ChatModel(templates.LEARNT[request.param])


@pytest.mark.parametrize("name", [*PYDANTIC, *OTHERS])
def test_what_cannot_be_expressed_is_passed_over_and_the_rest_holds(model, name):
    schema, value = case(name)
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    how = {"template_kwargs": {"enable_thinking": False}}
    as_call = model.grammar(model.plan(ASK, tools, tool_choice="required", **how))
    as_answer = model.grammar(None, StructuredOutput(json_schema=schema, lenient=True))
    for digit in "7x":
        document = {"a": value, "b": digit}
        reply, _ = written(model, calling(("f", document)), tools)
        assert model.allows(as_call, reply.split("</think>")[-1].strip()) == (digit == "7")
        assert model.allows(as_answer, json.dumps(document)) == (digit == "7")


def test_one_tools_lookahead_spoils_no_other(model):
    odd = tool("odd", {"a": OTHERS["lookahead"][0]})
    plain = tool("plain", {"b": DIGIT}, strict=True)
    how = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    plan, rng = model.plan(ASK, [odd, plain], **how), random.Random(0)
    grammar = model.grammar(plan)
    calls = [model.read_calls(model.wander(grammar, rng), plan)[2][0] for _ in range(12)]
    assert {name for name, _ in calls} == {"odd", "plain"}
    assert all(
        len(given["a"]) <= 9 if name == "odd" else given["b"].isdigit() for name, given in calls
    )
    odd["function"]["strict"] = True
    with pytest.raises(InvalidRequest, match="'odd' is strict, but"):
        model.grammar(model.plan(ASK, [odd, plain]))
