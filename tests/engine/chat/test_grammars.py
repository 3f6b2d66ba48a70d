"""Under `auto`, a grammar holds just what the reader takes for a call, and nothing else."""

import json

import pytest

from shoal.engine.options.model import StructuredOutput
from tests.engine.chat import templates
from tests.engine.chat.chat_models import ASK, ChatModel, tool

TOOLS = [tool("f", {"n": {"type": "integer"}}, strict=True)]
GOOD, BAD = (json.dumps({"name": "f", "parameters": {"n": n}}) for n in (1, "x"))
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
UNMARKED = templates.PYTHON.replace("<|py_begin|>", "").replace("<|py_end|>", "")
PLAN = "<|channel|>commentary<|message|>Plan.<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize("has_marks", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize(
    ("source", "allowed", "refused"),
    [
        (
            templates.HERMES,
            [f"{CALL}\n", f"So.\n{CALL}\nDone.", f"{CALL}\n{CALL}", CALL.replace(": 1", ":1")],
            [f"{CALL}\nAnd {CALL.replace('1', 'true')}"],
        ),
        (
            templates.BARE,
            [GOOD, '{"name": "Bob", "age": 3}', f"Like {BAD}", f"{GOOD}\n"],
            [BAD, BAD.replace("{", '{"type": "function", ', 1), BAD.replace("{", " {\n ", 1)],
        ),
        (UNMARKED, ["See [1] and [g(n=1)].", "So [f(n=1)]"], ['So [f(n="x")]']),
        (templates.CHANNELS, [f"{PLAN}Done."], []),
    ],
    ids=["hermes", "bare", "unmarked", "channels"],
)
def test_text_stays_free_and_calls_are_held(source, allowed, refused, has_marks):
    model = ChatModel(source, has_marks=has_marks)
    grammar = model.grammar(model.plan(ASK, TOOLS))
    assert [reply for reply in allowed if not model.allows(grammar, reply)] == []
    assert [reply for reply in refused if model.allows(grammar, reply)] == []


def test_what_the_grammar_takes_for_text_is_no_call():
    model, reply = ChatModel(templates.BARE), '{"parameters": {"n": "x"}, "name": "f"}'
    assert model.read(reply, model.plan(ASK, TOOLS)) == ("", reply, [])


def test_a_bare_call_and_a_document_may_start_alike():
    model = ChatModel(templates.BARE)
    plan = model.plan(ASK, TOOLS)
    schema = tool("", {"name": {"type": "string"}})["function"]["parameters"]
    grammar = model.grammar(
        plan, StructuredOutput(json_schema=schema | {"additionalProperties": False})
    )
    assert model.allows(grammar, GOOD)
    assert model.allows(grammar, '{"name": "Bob"}')
    assert not model.allows(grammar, BAD)
    assert model.read('{"name": "Bob"}', plan, is_document=True) == ("", '{"name": "Bob"}', [])
