"""A checkpoint's `response_template`, as an author of probe replies.

It says how to read a reply, by regexes. A sample of each is enough to write one, and transformers'
own parser says which way of writing it is right. That parser does not read real replies, since it
strips whitespace from values and gives a call only once it is complete.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from shoal.engine.chat.formats.description import (
    ARGUMENTS,
    KEY,
    NAME,
    CallFormat,
    KeyedArguments,
    ReplyFormat,
)
from shoal.engine.chat.formats.probes import KEYS, NAMES, REASONING, TEXT, VALUE, ProbeCall
from shoal.engine.chat.formats.regex_samples import Way, sample
from shoal.engine.parsing import Json

WAYS = (Way(), Way(0, False), Way(1), Way(1, False), Way(2), Way(3))
_JOINING = Way(-1, False)
_REASONING_FIELD = "think|thought|reason|analysis"
_SIDES = ("open", "close")
_PROBE: list[ProbeCall] = [(NAMES[0], {KEYS[0]: VALUE, KEYS[1]: VALUE})]

Body = Callable[[Sequence[ProbeCall]], list[tuple[str, str]]]  # the name and text of each region


class ResponseTemplateAuthor:
    def __init__(self, template: Json, way: Way) -> None:
        self._way = way
        self.prompts = [""]
        self._template = template
        fields = template["fields"]
        self._reasoning_field = next((n for n in fields if re.search(_REASONING_FIELD, n)), "")
        bodies = self._bodies()
        right = (b for b in bodies if self.agrees_on_calls(self._calls(b, _PROBE), _PROBE))
        self._body = next(right, None)

    def write(self, reasoning: str = "", text: str = "", calls: Sequence[ProbeCall] = ()) -> str:
        if calls and self._body is None:
            return ""
        reply = ""
        if reasoning and self._reasoning_field:
            opener, closer = (self._edge(self._reasoning_field, side) for side in _SIDES)
            reply += (opener or closer.replace("/", "", 1)) + reasoning + closer
        if text:
            opener, closer = (self._edge("content", side) for side in _SIDES)
            reply += opener + text + closer * bool(opener)
        if self._body and calls:
            joined = self._calls(self._body, calls, are_joined=True)
            reply += (
                joined if self.agrees_on_calls(joined, calls) else self._calls(self._body, calls)
            )
        return reply

    def agrees_on_calls(self, reply: str, calls: Sequence[ProbeCall]) -> bool:
        read = self._read(reply).get("tool_calls") or []
        flat = [call for each in read for call in (each if isinstance(each, list) else [each])]
        functions = [call.get("function", call) for call in flat if isinstance(call, dict)]
        return [(each.get("name"), each.get("arguments")) for each in functions] == list(calls)

    def agrees_on_reasoning(self, form: ReplyFormat) -> bool:
        opener, closer = (form.thinking.opener, form.thinking.closer) if form.thinking else ("", "")
        text = "".join(form.text_openers[:1]) + TEXT + form.text_closer
        message = self._read(opener + REASONING + closer + text)
        read = message.get(self._reasoning_field, ""), message.get("content", "")
        return REASONING in str(read[0]) and str(read[1]).strip() == TEXT

    def _calls(self, body: Body, calls: Sequence[ProbeCall], are_joined: bool = False) -> str:
        """Between calls that are joined, each regex takes its other way."""
        regions, written = body(calls), ""
        for index, (name, text) in enumerate(regions):
            opener = self._edge("tool_calls", "open", are_joined and index > 0)
            closer = self._edge("tool_calls", "close", are_joined and index < len(regions) - 1)
            written += opener.replace(NAME, name) + text + closer.replace(NAME, name)
        return written

    def _read(self, reply: str) -> Json:
        from transformers.utils.chat_parsing import parse_response  # not in every version

        try:
            return dict(parse_response(reply, self._template, prefix=""))
        except Exception:  # its errors are not documented
            return {}

    def _edge(self, name: str, side: str, is_joining: bool = False) -> str:
        field = self._template["fields"].get(name, {})
        literal = field.get(side, "")
        way = _JOINING if is_joining else self._way
        literal = literal[way.alternative % len(literal)] if isinstance(literal, list) else literal
        return str(literal) or sample(field.get(f"{side}_pattern", ""), way)

    def _bodies(self) -> Iterator[Body]:
        """Every way in which a region might hold calls."""
        field = self._template["fields"].get("tool_calls", {})
        settings = field.get("content_args", {})

        def each(write: Callable[[Json], str]) -> Body:
            return lambda calls: [(name, write(arguments)) for name, arguments in calls]

        if "tag_pattern" in settings:
            yield each(_keywords)
            padded = settings["tag_pattern"].replace(r"\s*(?P<value>", "\n(?P<value>")
            tag = sample(re.sub(r"(<value>[^()]*\))\\s\*", "\\1\n", padded), self._way)
            yield each(lambda given: "".join(_filled(tag, *pair) for pair in given.items()))
        if settings.get("unquoted_keys") and settings.get("string_delims"):
            yield each(lambda given: _with_bare_keys(given, settings["string_delims"][0][0]))
        yield each(_json)
        line = f"{KEY}{settings.get('kv_sep', ':')} {ARGUMENTS}{settings.get('line_sep', chr(10))}"
        yield each(lambda given: "".join(_filled(line, *pair) for pair in given.items()))
        yield lambda calls: [("", f"[{', '.join(f'{n}({_keywords(a)})' for n, a in calls)}]")]
        paths = dict(re.findall(r'"(name|arguments)": "\{(?:content\.)?(\w+)\}"', _json(field)))
        keys = paths.get("name", "name"), paths.get("arguments", "arguments")
        yield lambda calls: [("", _json(dict(zip(keys, call, strict=True)))) for call in calls]
        yield lambda calls: [("", _json([dict(zip(keys, call, strict=True)) for call in calls]))]


def widened(form: ReplyFormat, others: Sequence[ReplyFormat]) -> ReplyFormat:
    """One format that reads what each of them does, as far as they are of one kind."""
    thinking, calls = form.thinking, form.calls
    for other in others:
        if thinking and other.thinking:
            openers = {
                *thinking.other_openers,
                other.thinking.opener,
                *other.thinking.other_openers,
            }
            closers = {
                *thinking.other_closers,
                other.thinking.closer,
                *other.thinking.other_closers,
            }
            thinking = replace(
                thinking,
                other_openers=_besides(openers, thinking.opener),
                other_closers=_besides(closers, thinking.closer),
            )
        if calls and other.calls and type(calls.arguments) is type(other.calls.arguments):
            calls = _widened_calls(calls, other.calls)
    return replace(form, thinking=thinking, calls=calls)


def _widened_calls(calls: CallFormat, other: CallFormat) -> CallFormat:
    strays = {*calls.strays, *other.firsts, *other.strays}
    ends = {*calls.other_ends, other.end, *other.other_ends}
    syntax, theirs = calls.arguments, other.arguments
    if isinstance(syntax, KeyedArguments) and isinstance(theirs, KeyedArguments):
        known = {"".join(form.opener.split()) for form in syntax.forms}
        more = [form for form in theirs.forms if "".join(form.opener.split()) not in known]
        syntax = replace(syntax, forms=(*syntax.forms, *more))
    return replace(
        calls,
        strays=_besides(strays, calls.firsts[0]),
        other_ends=_besides(ends, calls.end),
        arguments=syntax,
    )


def _besides(markups: set[str], usual: str) -> tuple[str, ...]:
    """Whitespace makes no difference to a reader."""
    return tuple(
        sorted(m for m in markups if "".join(m.split()) not in ("", "".join(usual.split())))
    )


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _filled(markup: str, key: str, value: object) -> str:
    text = value if isinstance(value, str) else _json(value)
    return markup.replace(KEY, key).replace(ARGUMENTS, text)


def _keywords(arguments: Json) -> str:
    return ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())


def _with_bare_keys(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        members = (f"{key}:{_with_bare_keys(item, quote)}" for key, item in value.items())
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(_with_bare_keys(item, quote) for item in value)}]"
    return quote + value + quote if isinstance(value, str) else _json(value)
