"""What a schema asks of a string, as a terminal, for formats that write strings with no quotes."""

import re

from shoal.engine.chat.grammar.writer import ANY
from shoal.engine.parsing import Json

_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = f"(?:[1-9][0-9]{{3}}-{_DAY}|(?:[1-9][0-9]{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_SHORT_IPV6 = "|".join(
    f"(?:(?:{_GROUP}:){{{before - 1}}}{_GROUP})?::(?:{_GROUP}(?::{_GROUP}){{0,{6 - before}}})?"
    for before in range(1, 7)
)
_SPAN = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_SPAN})?|{_SPAN}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_%+-]+(?:\.[A-Za-z0-9_%+-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL}){{0,2}}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": f"(?:{_GROUP}:){{7}}{_GROUP}|{_SHORT_IPV6}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(?:[A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})+",
}
_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|.", re.DOTALL)
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n", "\r": r"\r"}


def string_terminal(schema: Json, *, strict: bool) -> str:
    """`ANY` if it asks nothing."""
    parts = []
    if isinstance(pattern := schema.get("pattern"), str):
        parts.append(_regex(_as_whole_match(pattern)))
    if (name := schema.get("format")) is not None:
        if isinstance(name, str) and name in _FORMATS:
            parts.append(_regex(_FORMATS[name]))
        elif strict:
            raise ValueError(f"Unknown format: {str(name)[:64]}")
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if (least, most) != (0, ""):
        if not (
            isinstance(least, int) and isinstance(most, int | str) and str(most or 0).isdigit()
        ):
            raise ValueError("minLength and maxLength must be integers")
        parts.append(f"/(?s:.{{{least},{most}}})/")
    return " & ".join(parts) or ANY


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it has anchors."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for part in _PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(part)

    def whole(parts: list[str]) -> str:
        starts, ends = parts[:1] == ["^"], parts[-1:] == ["$"]
        inner = "".join(parts[starts : len(parts) - ends])
        return f"{'' if starts else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}"

    return "|".join(map(whole, alternatives))


def _regex(expression: str) -> str:
    written = re.sub(r"(?s)\\.|[/\n\r]", lambda found: _ASCII.get(found[0], found[0]), expression)
    return f"/{written}/"
