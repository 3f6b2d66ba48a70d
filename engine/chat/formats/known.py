"""What no probe can show: formats that templates do not render, and models' ways of their own."""

import re
from collections.abc import Collection

import msgspec

from shoal.engine.chat.formats.description import (
    ARGUMENTS,
    ID,
    INDEX,
    JSON_TYPES,
    KEY,
    NAME,
    CallFormat,
    Envelope,
    JsonArguments,
    KeyedArguments,
    ReplyFormat,
    Thinking,
    ValueForm,
)

THINK = Thinking("<think>", "</think>")
HERMES = CallFormat(
    ("<tool_call>\n",), "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", Envelope()
)
_LLAMA_ENVELOPE = Envelope(f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}', "name", "parameters")
LLAMA = CallFormat(("", "<|python_tag|>"), "; ", "", _LLAMA_ENVELOPE, follows_text=False)
BY_NAME = {"hermes": HERMES, "llama": LLAMA}

PYTHON_KEYWORDS = KeyedArguments(
    (
        ValueForm(f'{KEY}="', '"', ("string",), is_escaped=True),
        ValueForm(f"{KEY}='", "'", ("string",), is_escaped=True),
        ValueForm(f"{KEY}=", "", JSON_TYPES[1:]),
    ),
    ", ",
)
_KIMI_HEAD = f"<|tool_call_begin|>functions.{NAME}:{INDEX}<|tool_call_argument_begin|>"
# Each family's name, the signs of it in a template or a vocabulary, and its format.
_UNRENDERED = (
    (
        "Kimi",
        ("<|tool_calls_section_begin|>",),
        CallFormat(
            (f"<|tool_calls_section_begin|>{_KIMI_HEAD}",),
            f"<|tool_call_end|>{_KIMI_HEAD}",
            "<|tool_call_end|><|tool_calls_section_end|>",
            JsonArguments(),
        ),
    ),
    (
        "LFM",
        ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["),
        CallFormat(
            (f"<|tool_call_start|>[{NAME}(",), f"), {NAME}(", ")]<|tool_call_end|>", PYTHON_KEYWORDS
        ),
    ),
    (
        "Phi-4-mini",
        ("<|/tool|>",),
        CallFormat(("<|tool_call|>[", "functools[", "["), ", ", "]<|/tool_call|>", Envelope()),
    ),
    (
        "Granite",
        ("<|tool_call|>",),
        CallFormat(("<|tool_call|>[", "<tool_call>["), ", ", "]", Envelope()),
    ),
    ("Hermes", ("<tool_call>",), HERMES),
)
_THINKING_CLOSER = re.compile(r"</[\w:|]{0,16}think[\w:]{0,16}>|\[/THINK\]")
_CHANNEL, _MESSAGE = "<|channel|>", "<|message|>"


def unrendered_calls(template: str, tokens: Collection[str]) -> tuple[str, CallFormat] | None:
    """A template says more than a vocabulary, which may have tokens that the model never uses."""
    for known in (template, tokens):
        for family, signs, form in _UNRENDERED:
            if any(sign in known for sign in signs):
                return family, form
    return None


def unrendered_thinking(template: str) -> Thinking | None:
    """For a template that only strips reasoning from the history, or only asks for it."""
    if found := _THINKING_CLOSER.search(template):
        return Thinking(found[0].replace("/", "", 1), found[0])
    return THINK if THINK.opener in template else None


def with_variants(form: ReplyFormat, template: str) -> ReplyFormat:
    """Add the ways in which models stray from what their templates write."""
    calls, thinking, replace = form.calls, form.thinking, msgspec.structs.replace
    if thinking and thinking.opener.startswith(_CHANNEL) and _MESSAGE in thinking.opener:
        return _harmony(form, thinking)
    if "<response></response>" in template and not form.text_openers:  # Granite, if it thinks
        form = replace(form, text_openers=("", "<response>"), text_closer="</response>")
    if calls is None:
        return form
    if calls.firsts == ("",) and isinstance(calls.arguments, Envelope):
        return replace(form, calls=replace(calls, firsts=LLAMA.firsts, next=calls.next or "; "))
    without_id = re.sub(rf"\[CALL_ID\]{ID}", "", calls.firsts[0])
    return replace(
        form, calls=replace(calls, firsts=tuple(dict.fromkeys([*calls.firsts, without_id])))
    )


def _harmony(form: ReplyFormat, thinking: Thinking) -> ReplyFormat:
    """Its header may name the tool before or after the channel, and the type or not."""
    calls, to = form.calls, f" to=functions.{NAME}"
    types = (" <|constrain|>json", " json", "")
    if calls:
        heads = [
            f"{_CHANNEL}commentary{to}",
            f"{to}{_CHANNEL}commentary",
            f"{_CHANNEL}analysis{to}",
        ]
        firsts = [
            *calls.firsts,
            *(f"{h}{kind}{_MESSAGE}".lstrip() for h in heads for kind in types),
        ]
        calls = msgspec.structs.replace(
            calls, firsts=tuple(dict.fromkeys(firsts)), text_break=thinking.closer
        )
    others = (f"{_CHANNEL}final{types[0]}{_MESSAGE}", f"{_CHANNEL}commentary{_MESSAGE}")
    openers = (*form.text_openers[:1], *others)
    return ReplyFormat(thinking, openers, form.text_closer, calls)
