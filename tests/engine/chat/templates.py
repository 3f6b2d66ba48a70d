"""Small chat templates, each in the manner of one family of models."""

_TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}<|im_end|>{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
_PAIRS = "{% for k, v in f.arguments.items() %}"
_RAW = "{{ v if v is string else v | tojson }}"
_END = "{% endfor %}"
_COMMA = "{{ ', ' if not loop.last }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'


def turns(calls, thought=_THOUGHT, opening=_SWITCH, text="{{ m.content }}", start=_TOOLS):
    """Line breaks are written as expressions, since Jinja trims those that follow a tag."""
    source = (
        f"{start}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{{% if m.role == 'assistant' %}}{thought}{text}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"<|im_end|>\n{_END}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )
    return source.replace("\n", "{{ '\\n' }}")


HERMES = turns(f"{_EACH}\n<tool_call>\n{_OBJECT}\n</tool_call>{_END}")
XML = turns(
    f"{_EACH}\n<tool_call>\n<function={{{{ f.name }}}}>\n{_PAIRS}<parameter={{{{ k }}}}>\n{_RAW}\n"
    f"</parameter>\n{_END}</function>\n</tool_call>{_END}",
    thought="<think>\n{{ m.reasoning_content }}\n</think>\n\n",
    opening="<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}",
)
PAIRS = turns(
    f"{_EACH}<tool_call>{{{{ f.name }}}}{_PAIRS}<arg_key>{{{{ k }}}}</arg_key>"
    f"<arg_value>{_RAW}</arg_value>{_END}</tool_call>{_END}"
)
TYPED = turns(
    f'<|calls_begin|>{_EACH}<use tool="{{{{ f.name }}}}" n="{{{{ loop.index }}}}">{_PAIRS}'
    f'<with key="{{{{ k }}}}" text="{{{{ (v is string) | tojson }}}}">{_RAW}</with>{_END}'
    f"</use>{_END}<|calls_end|>"
)
PYTHON = turns(
    f"<|py_begin|>[{_EACH}{{{{ f.name }}}}({_PAIRS}{{{{ k }}}}={{{{ v | tojson }}}}{_COMMA}{_END})"
    f"{_COMMA}{_END}]<|py_end|>"
)
UNESCAPED = PYTHON.replace("v | tojson", '"\'" + v + "\'" if v is string else v | tojson')
BARE_KEYS = turns(
    f"{_EACH}<|tool_call>call:{{{{ f.name }}}}{{{{ data(f.arguments) }}}}<tool_call|>{_END}",
    thought="{% if m.reasoning and m.tool_calls %}"
    "<|mind>inner\n{{ m.reasoning }}<mind|>{% endif %}",
    opening="",
    start=_TOOLS + "{% macro data(v) %}{% if v is string %}<|q|>{{ v }}<|q|>"
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ data(x) }}"
    "{{ ',' if not loop.last }}{% endfor %}}{% elif v is iterable %}[{% for x in v %}{{ data(x) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
)
NESTED = turns(
    f'<tool_call>{_EACH}<|x|><run name="{{{{ f.name }}}}">{{{{ data(f.arguments) }}}}<|x|></run>'
    f"{_END}</tool_call>",
    start=_TOOLS + "{% macro data(v) %}{% if v is string %}{{ v }}{% elif v is mapping %}"
    "{% for k, x in v.items() %}<|x|><{{ k }}>{{ data(x) }}<|x|></{{ k }}>{% endfor %}"
    "{% elif v is iterable %}{% for x in v %}<|x|><li>{{ data(x) }}<|x|></li>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
)
# One call at a time, with no markup and no text beside it.
BARE = turns(
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one at a time') }}{% endif %}"
    + _EACH
    + _OBJECT.replace('arguments":', 'parameters":')
    + _END,
    thought="",
    opening="",
    text="{{ m.content if not m.tool_calls }}",
)
# It wants short ids, and speakers who take turns.
STRICT = (
    "{% set ns = namespace(n=0) %}{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system first') }}{% endif %}"
    "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (ns.n % 2 == 0) %}{{ raise_exception('take turns') }}{% endif %}"
    "{% set ns.n = ns.n + 1 %}{% endif %}"
    f"{{% if m.tool_calls %}}{_EACH}"
    "{% if c.id | length != 9 %}{{ raise_exception('nine letters') }}{% endif %}"
    "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}{% endfor %}</s>"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
CHANNELS = (
    f"{_TOOLS}{{% for m in messages %}}"
    "{% if m.role == 'assistant' %}{% if m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions."
    "{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}"
    "{% elif m.role != 'developer' or loop.first %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|constrain|> #}"
)
WRAPPED = turns(
    f'<|ACT|>[{_EACH}{{"n": "{{{{ loop.index0 }}}}", "tool": "{{{{ f.name }}}}", '
    f'"input": {{{{ f.arguments | tojson }}}}}}{_COMMA}{_END}]<|END_ACT|>',
    text="{% if m.content %}<|SAY|>{{ m.content }}<|END_SAY|>{% endif %}",
)
# It prints an id where the name belongs, and joins the arguments as text.
NAMED_BY_ID = turns(
    f"{_EACH}<|call_begin|>{{{{ c.id + '<|args|>' + f.arguments }}}}<|call_end|>{_END}"
)

LEARNT = {
    "hermes": HERMES,
    "xml": XML,
    "pairs": PAIRS,
    "typed": TYPED,
    "python": PYTHON,
    "unescaped": UNESCAPED,
    "bare keys": BARE_KEYS,
    "nested": NESTED,
    "bare": BARE,
    "strict": STRICT,
    "channels": CHANNELS,
    "wrapped": WRAPPED,
    "named by id": NAMED_BY_ID,
}

NO_SYSTEM = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('take turns') }}{% endif %}<|turn|>{{ m.role }} {{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant {% endif %}"
)
TOOLS_IN_SYSTEM = (
    "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}"
    "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant {% endif %}"
)
# The name comes last, so nothing can be said of a call until it is over.
UNREADABLE = turns(
    f"{_EACH}<tool_call>{{{{ f.arguments | tojson }}}} for {{{{ f.name }}}}</tool_call>{_END}"
)
