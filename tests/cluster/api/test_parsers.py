"""The tool-call parser and the reasoning splitter, which must not care how text is cut up."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.cluster.api.chat.reply_format import ReplyFormat, ReplyReader
from shoal.cluster.api.chat.tools.formats import HERMES, LLAMA
from shoal.engine.text.chat_prompt import REASONING_MARKERS

FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<tool", "<think>", "</think>", "</th", "<|python_tag|>"),
    *('{"name": "f", "arguments": {', '{"name": "f"', '"parameters": ', '"a"', "}}"),
    *'{}[]":,;<\\ \né1',
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=16).map("".join)
forms = st.sampled_from([HERMES, LLAMA])
json_values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)


def read(pieces, form, *, markers=None, thinking=False, parallel=True, final=True):
    reader = ReplyReader(ReplyFormat(markers, thinking, form, frozenset("fg"), parallel))
    reasoning, content, calls = "", "", []
    for number, piece in enumerate(pieces, 1):
        thought, text, deltas = reader.feed(piece, final=final and number == len(pieces))
        reasoning, content = reasoning + thought, content + text
        for delta in deltas:
            if delta.name:
                assert delta.index == len(calls)
                calls.append((delta.name, ""))
            calls[delta.index] = (calls[delta.index][0], calls[delta.index][1] + delta.arguments)
    return reasoning, content, calls


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, "a < b <tool> c \n", None, []),
        (HERMES, "Sure.\n" + HERMES.write("f", {"a": "}<"}), "Sure.", [("f", '{"a": "}<"}')]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call> Done', "Done", [("f", "{}")]),
        (
            HERMES,
            '<tool_call>{"arguments":{"a":1},"name":"f"}</tool_call>',
            "",
            [("f", '{"a": 1}')],
        ),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {}\n</tool_call>', "", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": [1', "", [("f", '{"a": [1')]),
        (HERMES, 'So <tool_call>{"name": "f', None, []),
        (HERMES, "Write <tool_call> first, or <tool_call>{oops}</tool_call>", None, []),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {}}', "", [("f", "{}")]),
        (LLAMA, f"{LLAMA.write('f', {})}; {LLAMA.write('g', {})}", "", [("f", "{}"), ("g", "{}")]),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', "", [("g", "{}")]),
        (LLAMA, ' {"name": "Ada", "parameters": {}} ', None, []),
        (LLAMA, '{"name": "f", "age": 3}', None, []),
        (LLAMA, "Use " + LLAMA.write("f", {}), None, []),
    ],
)
def test_a_reply_reads_the_same_split_at_every_position(form, text, content, calls):
    expected = ("", text if content is None else content, calls)
    assert read(list(text), form) == expected
    for cut in range(len(text) + 1):
        assert read([text[:cut], text[cut:]], form) == expected


@settings(max_examples=300)
@given(texts, forms, st.lists(st.integers(0, 80)), st.booleans(), st.booleans(), st.booleans())
def test_cuts_never_change_what_has_been_read(text, form, cuts, thinking, parallel, final):
    how = {
        "markers": REASONING_MARKERS[0],
        "thinking": thinking,
        "parallel": parallel,
        "final": final,
    }
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text) + 80])]
    whole = read([text], form, **how)
    assert read(pieces, form, **how) == read([*text, ""], form, **how) == whole
    assert parallel or len(whole[2]) <= 1


@given(texts, forms)
def test_text_with_no_call_comes_back_untouched(text, form):
    _, content, calls = read([*text, ""], form)
    assert calls or content == text


@given(st.lists(st.dictionaries(texts, json_values, max_size=2), min_size=1, max_size=3), forms)
def test_written_calls_are_read_back(arguments, form):
    text = form.separator.join(form.write("f", each) for each in arguments)
    _, content, calls = read(list(text), form)
    assert (content, [json.loads(each) for _, each in calls]) == ("", arguments)


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (" <think>\na b\n</think>\n\nc ", "a b", "c "),
        ("<think>cut </thi", "cut </thi", ""),
        (" no <think>a</think>", "", " no <think>a</think>"),
        ("<thi", "", "<thi"),
        (f"<think>{HERMES.write('f', {})}</think>no", HERMES.write("f", {}), "no"),
    ],
)
def test_reasoning_is_only_what_the_reply_starts_with(text, reasoning, content):
    assert read(list(text), HERMES, markers=REASONING_MARKERS[0]) == (reasoning, content, [])
