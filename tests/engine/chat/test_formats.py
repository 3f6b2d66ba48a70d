"""Formats are learnt, proven and read exactly, whatever family a template is of."""

import json
import random
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.engine.chat.formats.description import NAME, CallFormat, JsonArguments, ReplyFormat
from shoal.engine.chat.reading.reader import ReplyReader
from shoal.engine.chat.reading.values import as_json
from shoal.engine.chat.reply_plan import OfferedTool, ReplyPlan
from shoal.engine.errors import InvalidRequest
from tests.engine.chat import checks, templates
from tests.engine.chat.chat_models import ASK, ChatModel, calling, tool
from tests.models import CHAT_TEMPLATE

FG = [tool("f", {}, additionalProperties=True), tool("g", {})]


@cache
def model_of(name, has_marks=True):
    return ChatModel(templates.LEARNT[name], has_marks=has_marks)


@pytest.mark.parametrize("has_marks", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("name", templates.LEARNT)
def test_a_family(name, has_marks):
    model = model_of(name, has_marks)
    assert model.template.chosen.calls_origin == "learnt from the chat template"
    assert checks.check_replies_are_read(model) >= 2
    checks.check_nothing_is_dropped(model)
    checks.check_own_replies_are_allowed(model)
    checks.check_grammars(model)


SCRAPS = [
    "</parameter>",
    "</arg_value>",
    "</with>",
    "<think>",
    "</think>",
    "null",
    "12",
    "a=",
    "é🙂",
]
texts = st.lists(st.sampled_from([*SCRAPS, *" \n\t\"'\\,:{}[]()<>"]), max_size=8).map("".join)


@pytest.mark.parametrize("name", sorted(set(templates.LEARNT) - {"unescaped"}))
@settings(max_examples=40, derandomize=True, deadline=None)
@given(text=texts, inner=texts, number=st.integers() | st.floats(-1e30, 1e30))
def test_any_value_comes_back_exactly(name, text, inner, number):
    model, strings = model_of(name), {"type": "array", "items": {"type": "string"}}
    tools = [tool("f", {"a": {"type": "string"}, "b": strings, "c": {"type": "number"}})]
    arguments = {"a": text, "b": [inner], "c": number}
    reply, plan = checks.written(model, calling(("f", arguments), reasoning_content="Hm."), tools)
    assert model.read_calls(reply, plan)[2] == [("f", arguments)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12345", "12345"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "array"], "items": {"type": "string"}}, "[1]", "[1]"),
        ({}, "(1)", "(1)"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "123456789012345678901234567890", 123456789012345678901234567890),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "object"}, "{'a': (1, None), 'b': \"it's\",}", {"a": [1, None], "b": "it's"}),
        ({}, "[1]", [1]),
        ({}, '"a"', '"a"'),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(schema, text, value):
    model = model_of("pairs")
    plan = model.plan(ASK, [tool("f", {"k": schema}, **{"$defs": {"code": {"type": "string"}}})])
    reply = f"<tool_call>f<arg_key>k</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert model.read_calls(reply, plan)[2] == [("f", {"k": value})]


def hermes(body):
    return f"<tool_call>{body}</tool_call>"


F = '{"name": "f", "parameters": {}}'
HEAD = "</think><tool_call>\n<function=f>\n<parameter=k>\n"


@pytest.mark.parametrize(
    ("name", "reply", "text", "calls"),
    [
        ("hermes", "a < b <tool> c \n", None, []),
        ("hermes", hermes('{"name": "f"}') + " Done", "Done", [("f", "{}")]),
        ("hermes", hermes('{"arguments":{"a":1},"name":"f"}'), "", [("f", '{"a":1}')]),
        ("hermes", hermes('{"name": "f", "arguments": "{}"}'), "", [("f", "{}")]),
        ("hermes", hermes('{"name": "f", "arguments": {}\n'), "", [("f", "{}")]),
        ("hermes", hermes("{'name': 'h', 'arguments': {'a': True}}"), "", [("h", '{"a": true}')]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": "}<"}}',
            "",
            [("f", '{"a": "}<"}')],
        ),
        ("hermes", "Write <tool_call> first, or " + hermes("{oops}"), None, []),
        ("bare", f"<|python_tag|>{F}; {F}\n{F}", "", [("f", "{}")] * 3),
        ("bare", '{"type": "function", "name": "g", "parameters": {}}', "", [("g", "{}")]),
        ("bare", ' {"name": "Ada", "parameters": {}} ', None, []),
        ("bare", '{"name": "f", "age": 3}', None, []),
        ("bare", f"Use {F}", None, []),
        ("xml", HEAD + "v\n</parameter>\n</function>", "", [("f", '{"k": "v"}')]),
        ("xml", HEAD + "v\n</parameter></tool_call>", "", [("f", '{"k": "v"}')]),
        ("xml", HEAD + "v</function>\n</tool_call>", "", [("f", '{"k": "v"}')]),
        ("xml", "</think><function=f>\n</function>", "", [("f", "{}")]),
        ("xml", HEAD + "v", "", [("f", '{"k": "v"}')]),
        ("typed", '<|calls_begin|><use tool=f n="1"></use>', "", [("f", "{}")]),
        ("bare", f"So.<|python_tag|>{F}, {F}", "So.", [("f", "{}")] * 2),
        ("bare keys", '<|tool_call>call:f{k:"a, b"}<tool_call|>', "", [("f", '{"k": "a, b"}')]),
        ("python", "<|py_begin|>[f(k='''a''',\n), g()]", "", [("f", '{"k": "a"}'), ("g", "{}")]),
        ("channels", "<|channel|>analysis to=f code<|message|>{}", "", [("f", "{}")]),
        ("channels", "<|channel|>final<|message|>    a\nb", "    a\nb", []),
        ("strict", "[TOOL_CALLS]f{}", "", [("f", "{}")]),
        ("strict", "So.[TOOL_CALLS]f[ARGS]{}", "So.", [("f", "{}")]),
        (
            "unescaped",
            "<|py_begin|>[f(k='it's', j=\"\\n\")]<|py_end|>",
            "",
            [("f", '{"k": "it\'s", "j": "\\n"}')],
        ),
        (
            "channels",
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}",
            "So.",
            [("f", "{}")],
        ),
    ],
)
def test_a_model_may_stray_from_its_template(name, reply, text, calls):
    model = model_of(name, has_marks=False)
    expected = ("", reply if text is None else text, calls)
    assert model.read(reply, model.plan(ASK, FG)) == expected


@pytest.mark.parametrize("name", templates.LEARNT)
def test_a_call_that_is_cut_short_is_never_text_and_never_looks_whole(name):
    model, tools = model_of(name), [tool("f", {"k": {"type": "string"}, "n": {"type": "integer"}})]
    whole = {"k": "some words", "n": 123}
    reply, plan = checks.written(model, calling(("f", whole), reasoning_content="Hm."), tools)
    ids = model.ids(reply)
    for count in range(len(ids) + 1):
        _, text, calls = model.read(ids[:count], plan, ending="length")
        assert not text.strip() or (name == "bare" and not calls), ids[:count]
        for _, arguments in calls:
            assert json.dumps(whole).startswith(arguments.rstrip())


def test_a_call_in_the_reasoning_counts_only_if_that_never_ends():
    model, call = model_of("hermes", False), hermes('{"name": "f", "arguments": {}}')
    plan = model.plan(ASK, FG)
    assert model.read(f"<think>a {call} b</think>c", plan) == (f"a {call} b", "c", [])
    assert model.read(f"<think>a {call}", plan, ending="length") == (f"a {call}", "", [])
    assert model.read(f"<think>a {call}", plan) == ("a", "", [("f", "{}")])


@pytest.mark.parametrize("value", ['"{{ v }}"', "{{ v }}"])
def test_python_is_read_as_python_however_carelessly_a_template_writes_it(value):
    model = ChatModel(templates.PYTHON.replace("{{ v | tojson }}", value))
    plan = model.plan(ASK, [tool("f", {"n": {"type": "integer"}, "k": {"type": "string"}})])
    read = model.read_calls('<|py_begin|>[f(n=3, k="a\\nb")]<|py_end|>', plan)
    assert read == ("", "", [("f", {"n": 3, "k": "a\nb"})])


def test_a_key_that_a_format_cannot_write_is_refused():
    with pytest.raises(InvalidRequest, match="cannot write 'a:b', an argument of 'f'"):
        model_of("bare keys").plan(ASK, [tool("f", {"a:b": {}})])


def test_a_string_that_is_never_closed_is_scanned_once():
    text = "[" + '"a \\" ' + '\\"a ' * 200_000
    assert as_json(text) is None  # which would take minutes otherwise


def test_reasoning_is_known_by_the_template_stripping_it():
    source = CHAT_TEMPLATE.replace("m.content", "m.content.split('</muse>')[-1]")
    model = ChatModel(source)
    assert model.read("<muse>a</muse>b", model.plan()) == ("a", "b", [])


def test_a_marker_that_is_only_spelt_out_stays_text():
    model = model_of("hermes")
    text = "<think>a</think>" + hermes('{"name": "f", "arguments": {}}')
    letters = [token for letter in text for token in model.ids(letter)]
    assert model.read(letters, model.plan(ASK, FG)) == ("", text, [])
    assert model.read(text, model.plan(ASK, FG)) == ("a", "", [("f", "{}")])


@pytest.mark.parametrize("name", templates.LEARNT)
def test_no_reply_breaks_the_reader_and_a_fork_reads_on_alike(name):
    model, rng = model_of(name), random.Random(0)
    plan = model.plan(ASK, FG)
    scraps = [*model.format.markup(), "f", "{", "}", '"', "\\", '{"name": "f", "arguments": {', " "]
    scraps = [s.replace("«name»", "f").replace("«key»", "k") for s in scraps]
    for _ in range(150):
        reader = ReplyReader(plan)
        first, second = (reader.alphabet.signed("".join(rng.choices(scraps, k=5))) for _ in "ab")
        reader.feed(first)
        ending = rng.choice(["stop", "length"])
        readings = [each.feed(second, ending) for each in (reader.fork(), reader)]
        texts = [[getattr(piece, "arguments", piece) for piece in each] for each in readings]
        assert texts[0] == texts[1]
        assert "".join(texts[0]).encode().decode() == "".join(texts[0])  # no sign is left in it


def test_a_format_that_fails_the_round_trip_is_refused():
    model = ChatModel(templates.UNREADABLE)
    assert model.template.chosen.calls_summary.startswith("none: ")
    with pytest.raises(InvalidRequest, match=r"'auto' cannot be used.*cannot read back"):
        model.plan(ASK, FG)
    assert model.plan(ASK, FG, tool_choice="required").format.calls.firsts == ("<tool_call>\n",)
    assert ChatModel(templates.UNREADABLE, tool_format="llama").plan(ASK, FG).format.calls


def _declared(calls):
    thinking = {"open": "<muse>", "close_pattern": r"</muse>\s*"}
    fields = {"thinking": thinking, "tool_calls": calls | {"repeats": True}, "content": {}}
    return {"start_anchor": "assistant: ", "fields": fields}


NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
DECLARED = {
    '<do f id="x1"><arg k>\n  v \n</arg><arg n>3</arg></args></do>': {
        "open_pattern": r'\s*<do (?P<name>[^>\s]+)(?: id="\w+")?>',
        "close": "</do>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg (?P<key>\w+)>\s*(?P<value>.*?)\s*</arg>"},
        "transform": NAMED,
    },
    '<<f>>{"k": "  v ", "n": 3}<<.>>': {
        "open_pattern": r"<<(?P<name>\w+)>>",
        "close": "<<.>>",
        "content": "json",
        "transform": NAMED,
    },
    '<run>{"name": "f", "arguments": {"k": "  v ", "n": 3}}</go>': {
        "open": ["<go>", "<run>"],
        "close": "</go>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    "<py>[f(k='  v ', n=3)]</py>": {
        "open": "<py>",
        "close": "</py>",
        "content": "python-call-list",
        "transform_each": True,
        "transform": {
            "type": "function",
            "function": {"name": "{name}", "arguments": "{arguments}"},
        },
    },
}


@pytest.mark.parametrize("reply", DECLARED)
@pytest.mark.parametrize("source", [CHAT_TEMPLATE, templates.HERMES], ids=["silent", "contrary"])
def test_a_response_template_comes_first(source, reply):
    model = ChatModel(source, response_template=_declared(DECLARED[reply]))
    chosen = model.template.chosen
    assert chosen.calls_origin == chosen.thinking_origin == "from the response_template"
    plan = model.plan(ASK, [tool("f", {"k": {"type": "string"}, "n": {"type": "integer"}})])
    read = model.read_calls(f"<muse>Hm.</muse>So.{reply}{reply}", plan)
    assert read == ("Hm.", "So.", [("f", {"k": "  v ", "n": 3})] * 2)
    checks.check_grammars(model, walks=1)


def test_a_response_template_that_cannot_be_followed_is_not_guessed_at():
    odd = {"open_pattern": "(?<=x)y", "close": "z", "content": "int"}
    assert ChatModel(CHAT_TEMPLATE, response_template=_declared(odd)).format.calls is None


@pytest.mark.parametrize(
    ("sign", "reply"),
    [
        ("<|tool_call|>", '<|tool_call|>[{"name": "f", "arguments": {"k": 1}}]'),
        ("<|/tool|>", 'functools[{"name": "f", "arguments": {"k": 1}}]'),
        ("<|/tool|>", '<|tool_call|>[{"name": "f", "arguments": {"k": 1}}]<|/tool_call|>'),
        ("<|tool_list_start|>", "<|tool_call_start|>[f(k=1)]<|tool_call_end|>"),
        (
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:7"
            '<|tool_call_argument_begin|>{"k": 1}<|tool_call_end|><|tool_calls_section_end|>',
        ),
    ],
)
def test_a_family_whose_template_renders_no_calls(sign, reply):
    model = ChatModel(CHAT_TEMPLATE + f"{{# {sign} #}}")
    assert model.read_calls(reply, model.plan(ASK, FG)) == ("", "", [("f", {"k": 1})])
    checks.check_nothing_is_dropped(model)
    checks.check_grammars(model, walks=1)


def test_the_operator_may_say_how_reasoning_is_marked():
    reply = "<think>a</think>b"
    told = ChatModel(CHAT_TEMPLATE, reasoning_format="think")
    assert told.read(reply, told.plan()) == ("a", "b", [])
    assert ChatModel(templates.HERMES, reasoning_format="none").plan() is None


def test_what_was_text_under_other_tools_can_still_be_a_call():
    form = ReplyFormat(calls=CallFormat((f"[{NAME}(",), None, ")]", JsonArguments()))
    for name, num_calls in [("g", 0), ("f", 1)]:
        reader = ReplyReader(ReplyPlan(form, tools=(OfferedTool(name, "{}"),)))
        for text in ["So", "[f(", "{}", ")]"]:
            reader.feed(text)
        assert reader.num_calls == num_calls
