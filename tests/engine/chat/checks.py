"""What must hold of any template, whether it is one of ours or a model maker's."""

import json
import random

import jsonschema
from msgspec.structs import replace

from shoal.engine.options.model import StructuredOutput
from tests.engine.chat.chat_models import ASK, calling, tool

POINT = {"type": "object", "properties": {"tag": {"type": "string"}, "x": {"type": "number"}}}
PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer", "minimum": 3, "maximum": 99},
    "day": {"type": "string", "format": "date"},
    "flag": {"type": "boolean"},
    "id": {"type": "string", "pattern": "^[0-9]{3}$"},
    "points": {"type": "array", "items": POINT | {"required": ["tag"]}, "maxItems": 2},
    "unit": {"type": "string", "enum": ["true", "km"]},
}
PROPERTIES = {key: schema | {"description": "It."} for key, schema in PROPERTIES.items()}
EDIT = {
    "code": '    def f(a, b="c"):\n\t\treturn {a: "\\n é🙂 <b> & ]"}  \n\n',
    "count": 12,
    "day": "2024-02-29",
    "flag": False,
    "id": "007",
    "points": [{"tag": "12", "x": -1.5}, {"tag": " a, b: }"}],
    "unit": "true",
}
TOOLS = [tool("edit", PROPERTIES, True), tool("edit.all-2", {}, True, additionalProperties=False)]
THINKING = {"enable_thinking": True, "thinking": True}
ANSWER = StructuredOutput(
    json_schema={"type": "object", "properties": {}, "additionalProperties": False}
)


def written(model, message, tools=TOOLS):
    """A reply as the template writes it, and the plan for reading it. None if it cannot."""
    plan = model.plan(ASK, tools, template_kwargs=THINKING)
    (spelt,) = model.template._renderer.style.of([message])
    try:
        reply, unused = model.rendered_reply(spelt, tools, **THINKING)
    except Exception:  # it takes one call at a time, or no text beside one
        return None
    if unused.strip():  # it leaves out of the history what a prompt opens
        return None
    if plan.phase == "reasoning" and plan.format.thinking.closer.strip() not in reply:
        plan = replace(plan, phase="answer")
    return reply, plan


def check_replies_are_read(model):
    """Returns how many calls it could check."""
    checked, thought = 0, {"reasoning_content": "Let me see.\nYes."}
    for message in [
        calling(content="Hello <there>!", **thought),
        calling(("edit", EDIT), **thought),
        calling(("edit", EDIT), ("edit.all-2", {}), **thought),
        calling(("edit.all-2", {}), content="On it."),
        calling(("edit", EDIT)),
    ]:
        if (found := written(model, message)) is None:
            continue
        reply, plan = found
        ids = model.ids(reply)
        shown = model.tokenizer.decode(ids)
        reasoning, text, calls = model.read_calls(ids, plan)
        sent = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
        sent = sent[: 2 if "edit.all-2" in shown else "2024-02-29" in shown]
        assert calls == sent, reply
        said = [each for each in (message.get("reasoning_content"), message["content"]) if each]
        assert [each.strip() for each in (reasoning, text) if each.strip()] == [
            each for each in said if each in shown
        ], reply
        checked += len(calls)
    return checked


def check_grammars(model, walks=3):
    """Whatever a grammar allows reads back as valid calls, or as the document."""
    rng, finished = random.Random(0), 0
    plan = model.plan(ASK, TOOLS, tool_choice="required", template_kwargs=THINKING)
    grammar = model.grammar(plan)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    while finished < walks:
        if (ids := model.wander(grammar, rng)) is None:
            continue
        _, text, calls = model.read_calls(ids, plan)
        assert calls, model.tokenizer.decode(ids)
        assert not text.strip(), model.tokenizer.decode(ids)
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name], format_checker=jsonschema.FormatChecker())
        finished += 1
    if plan := model.plan(template_kwargs=THINKING):
        ids = model.wander(model.grammar(plan, ANSWER), rng)
        assert json.loads(model.read(ids, plan, is_document=True)[1]) == {}


def check_own_replies_are_allowed(model):
    """Under `auto`, strict tools leave the model free to write as its template does."""
    valid = EDIT | {"code": "  a = 1\n"}
    wrong = valid | {"count": 2}
    for message, is_valid in [
        (calling(content="Hello {there}!", reasoning_content="Hm."), True),
        (calling(("edit", valid), reasoning_content="Hm."), True),
        (calling(("edit", valid), ("edit.all-2", {}), reasoning_content="Hm."), True),
        (calling(("edit", wrong), reasoning_content="Hm."), False),
    ]:
        if (found := written(model, message)) is None:
            continue
        reply, plan = found
        if ("2024-02-29" in reply or is_valid) and "'tag'" not in reply:
            reply = reply if plan.phase == "reasoning" or "Hm." in reply else reply.lstrip()
            assert model.allows(model.grammar(plan), reply) == is_valid, reply


def check_nothing_is_dropped(model):
    def said(role, text, **more):
        return {"role": role, "content": text, **more}

    first = calling(("edit", {"code": "Word5"}), ("edit", {"code": "Word6"}), content="Word4")
    for number, call in enumerate(first["tool_calls"]):
        call["id"] = f"call_{number}0123456789abcdef"
    history = [
        said("system", "Word0"),
        said("developer", "Word1"),
        said("user", "Word2"),
        said("user", "Word3"),
        first | {"reasoning": "Hm."},
        said("tool", "Word7", tool_call_id="call_00123456789abcdef"),
        said("tool", "Word8", tool_call_id="call_10123456789abcdef"),
        said("user", "Word9"),
        said("assistant", "WordA"),
        said("developer", "WordB"),
        said("user", "WordC"),
    ]
    bare = {"type": "function", "function": {"name": "bare_tool"}}
    for end in (4, 7, 8, 11):
        prompt = model.prompt(history[:end], [*TOOLS, bare])
        words = {f"Word{mark}" for mark in "0123456789ABC"}
        assert not {w for w in words if w in str(history[:end]) and w not in prompt}, prompt
        assert "edit.all-2" in prompt
        assert "bare_tool" in prompt
