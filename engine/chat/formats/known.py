"""Formats that templates do not render, and so cannot teach."""

import re
from collections.abc import Collection

from shoal.engine.chat.formats.description import (
    ARGUMENTS,
    INDEX,
    JSON_TYPES,
    KEY,
    NAME,
    CallFormat,
    Envelope,
    JsonArguments,
    KeyedArguments,
    Thinking,
    ValueForm,
)
from shoal.engine.chat.formats.probes import REASONING, TEXT, Author

THINK = Thinking("<think>", "</think>")
HERMES = CallFormat(
    ("<tool_call>\n",), "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", Envelope()
)
_LLAMA_ENVELOPE = Envelope(f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}', "name", "parameters")
LLAMA = CallFormat(("",), "; ", "", _LLAMA_ENVELOPE, follows_text=False, strays=("<|python_tag|>",))
BY_NAME = {"hermes": HERMES, "llama": LLAMA}

PYTHON_KEYWORDS = KeyedArguments(
    (
        ValueForm(f'{KEY}="', '"', ("string",), is_escaped=True),
        ValueForm(f"{KEY}='", "'", ("string",), is_escaped=True),
        ValueForm(f"{KEY}=", "", JSON_TYPES[1:]),
        *(ValueForm(f"{KEY}={q * 3}", q * 3, ("string",), is_escaped=True) for q in "\"'"),
    ),
    ", ",
)


def _deepseek(words: str) -> str:
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")


_DEEPSEEK_HEAD = f"{_deepseek('call begin')}function{_deepseek('sep')}{NAME}\n```json\n"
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
    (
        "DeepSeek",
        (_deepseek("calls begin"),),
        CallFormat(
            (_deepseek("calls begin") + _DEEPSEEK_HEAD,),
            f"\n```{_deepseek('call end')}\n{_DEEPSEEK_HEAD}",
            f"\n```{_deepseek('call end')}{_deepseek('calls end')}",
            JsonArguments(),
        ),
    ),
    ("Hermes", ("<tool_call>",), HERMES),
)
_GEMMA_THINKING = Thinking("<|channel>thought\n", "<channel|>")
_THINKING_CLOSER = re.compile(r"</[\w:|]{0,16}think[\w:]{0,16}>|\[/THINK\]")


def unrendered_calls(template: str, tokens: Collection[str]) -> tuple[str, CallFormat] | None:
    """A template says more than a vocabulary, which may have tokens that the model never uses."""
    for known in (template, tokens):
        for family, signs, form in _UNRENDERED:
            if any(sign in known for sign in signs):
                return family, form
    if "tools" in template and re.search(r'ipython|python_tag|"parameters\\?": ', template):
        return "Llama", LLAMA
    return None


def unrendered_thinking(template: str, author: Author) -> Thinking | None:
    """For a template that only strips reasoning from the history, or only asks for it."""
    if found := _THINKING_CLOSER.search(template):
        return Thinking(found[0].replace("/", "", 1), found[0])
    if _GEMMA_THINKING.closer in template:
        return _GEMMA_THINKING
    for closer in dict.fromkeys(re.findall(r"</[\w:|-]{2,32}>", template)):
        opener, reply = closer.replace("/", "", 1), author.write(text=REASONING + closer + TEXT)
        is_opened = any(prompt.rstrip().endswith(opener) for prompt in author.prompts)
        ends_turns = closer in reply.partition(TEXT)[2]
        if TEXT in reply and (REASONING not in reply or (is_opened and not ends_turns)):
            return Thinking(opener, closer)
    return THINK if THINK.opener in template else None
