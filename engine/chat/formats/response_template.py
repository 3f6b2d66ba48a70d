"""A checkpoint's `response_template`, as an author of probe replies.

It says how to read a reply, by regexes. A sample of each is enough to write one, and transformers'
own parser says which way of writing it is right. That parser does not read real replies, since it
strips whitespace from values and gives a call only once it is complete.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shoal.engine.chat.formats.description import ARGUMENTS, KEY, NAME, ReplyFormat
from shoal.engine.chat.formats.probes import KEYS, NAMES, REASONING, TEXT, VALUE, ProbeCall
from shoal.engine.parsing import Json

_REGEX_PART = re.compile(
    r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|\(\?P?<\w+>|\(\?<?[=!]|\(\?\w*:|(?:[*+?]|\{\d*,?\d*\})[?+]?|.",
    re.DOTALL,
)
_HOLES = {"key": KEY, "value": ARGUMENTS}
_ESCAPES = {"n": "\n", "t": "\t", "s": " ", "d": "0", "w": "a", "S": "a", "b": "", "A": "", "Z": ""}
_PROBE: list[ProbeCall] = [(NAMES[0], {KEYS[0]: VALUE, KEYS[1]: VALUE})]

Body = Callable[[Sequence[ProbeCall]], list[tuple[str, str]]]  # the name and text of each region


class ResponseTemplateAuthor:
    def __init__(self, template: Json) -> None:
        self.prompts = [""]
        self._template = template
        fields = template["fields"]
        self._reasoning_field = next((n for n in fields if re.search("think|reason", n)), "")
        bodies = self._bodies()
        right = (b for b in bodies if self.agrees_on_calls(self._calls(b, _PROBE), _PROBE))
        self._body = next(right, None)

    def write(self, reasoning: str = "", text: str = "", calls: Sequence[ProbeCall] = ()) -> str:
        if calls and self._body is None:
            return ""
        reply = self._region(self._reasoning_field, reasoning) + self._region("content", text)
        return reply + self._calls(self._body, calls) if self._body and calls else reply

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
        return [str(part).strip() for part in read] == [REASONING, TEXT]

    def _calls(self, body: Body, calls: Sequence[ProbeCall]) -> str:
        return "".join(self._region("tool_calls", text, name) for name, text in body(calls))

    def _read(self, reply: str) -> Json:
        from transformers.utils.chat_parsing import parse_response  # not in every version

        try:
            return dict(parse_response(reply, self._template, prefix=""))
        except Exception:  # its errors are not documented
            return {}

    def _region(self, name: str, body: str, tool: str = "") -> str:
        field = self._template["fields"].get(name)
        if not body or (field is None and name != "content"):
            return ""
        opener, closer = (
            _edge(field or {}, side).replace(NAME, tool) for side in ("open", "close")
        )
        return opener + body + (closer if opener or name != "content" else "")

    def _bodies(self) -> Iterator[Body]:
        """Every way in which a region might hold calls."""
        field = self._template["fields"].get("tool_calls", {})
        settings = field.get("content_args", {})

        def each(write: Callable[[Json], str]) -> Body:
            return lambda calls: [(name, write(arguments)) for name, arguments in calls]

        if "tag_pattern" in settings:
            padded = settings["tag_pattern"].replace(r"\s*(?P<value>", "\n(?P<value>")
            tag = sample(re.sub(r"(<value>[^()]*\))\\s\*", "\\1\n", padded))
            yield each(lambda given: "".join(_filled(tag, *pair) for pair in given.items()))
        if settings.get("unquoted_keys") and settings.get("string_delims"):
            yield each(lambda given: _with_bare_keys(given, settings["string_delims"][0][0]))
        yield each(_json)
        line = f"{KEY}{settings.get('kv_sep', ':')} {ARGUMENTS}{settings.get('line_sep', chr(10))}"
        yield each(lambda given: "".join(_filled(line, *pair) for pair in given.items()))
        yield lambda calls: [("", f"[{', '.join(_python(*call) for call in calls)}]")]
        paths = dict(re.findall(r'"(name|arguments)": "\{(?:content\.)?(\w+)\}"', _json(field)))
        keys = paths.get("name", "name"), paths.get("arguments", "arguments")
        yield lambda calls: [("", _json(dict(zip(keys, call, strict=True)))) for call in calls]
        yield lambda calls: [("", _json([dict(zip(keys, call, strict=True)) for call in calls]))]


def sample(pattern: str) -> str:
    """A plain text that a regex matches, with a hole for each named group."""
    return _sample(iter(_REGEX_PART.findall(pattern)))


def _sample(parts: Iterator[str]) -> str:
    """Of the first alternative of a group."""
    pieces: list[str] = []
    first = None
    for part in parts:
        if part == ")":
            break
        if part == "|":
            first = "".join(pieces) if first is None else first
        elif part.startswith("("):
            inner, named = _sample(parts), re.fullmatch(r"\(\?P?<(\w+)>", part)
            hole = named and _HOLES.get(named[1], NAME if "name" in named[1] else None)
            pieces.append(hole or ("" if part[-1] in "=!" else inner))
        elif part[0] in "*+?{" and part != "{":
            if pieces and part[0] in "*?" and len(pieces[-1]) < 2:
                pieces[-1] = ""
        elif part[0] == "\\":
            pieces.append(_ESCAPES.get(part[1], part[1]))
        else:
            pieces.append("" if part in "^$" else "a" if part[0] in "[." else part)
    return "".join(pieces) if first is None else first


def _edge(field: Json, side: str) -> str:
    literal = field.get(side, "")
    return str(literal[0] if isinstance(literal, list) else literal) or sample(
        field.get(f"{side}_pattern", "")
    )


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _filled(markup: str, key: str, value: object) -> str:
    text = value if isinstance(value, str) else _json(value)
    return markup.replace(KEY, key).replace(ARGUMENTS, text)


def _python(name: str, arguments: Json) -> str:
    written = (f"{k}={_json(v) if isinstance(v, str) else repr(v)}" for k, v in arguments.items())
    return f"{name}({', '.join(written)})"


def _with_bare_keys(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        members = (f"{key}:{_with_bare_keys(item, quote)}" for key, item in value.items())
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(_with_bare_keys(item, quote) for item in value)}]"
    return quote + value + quote if isinstance(value, str) else _json(value)
