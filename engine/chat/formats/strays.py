"""The ways in which models stray from what their templates write."""

from itertools import product

from msgspec.structs import replace

from shoal.engine.chat.formats.atoms import Atoms
from shoal.engine.chat.formats.description import (
    FILLER,
    ID,
    NAME,
    CallFormat,
    Envelope,
    ReplyFormat,
    Thinking,
)
from shoal.engine.chat.formats.known import LLAMA

_CHANNEL, _MESSAGE, _TYPE = "<|channel|>", "<|message|>", "<|constrain|>"


def with_strays(form: ReplyFormat, template: str) -> ReplyFormat:
    calls, thinking = form.calls, form.thinking
    if thinking and thinking.opener.startswith(_CHANNEL) and _MESSAGE in thinking.opener:
        return _harmony(form, thinking)
    if "<response></response>" in template and not form.text_openers:  # Granite, if it thinks
        form = replace(form, text_openers=("", "<response>"), text_closer="</response>")
    if calls is None:
        return form
    if not calls.firsts[0].strip() and isinstance(calls.arguments, Envelope):
        calls = replace(calls, strays=LLAMA.strays, next=calls.next or LLAMA.next)
    return replace(form, calls=replace(calls, strays=(*calls.strays, *_shortened(calls))))


def _shortened(calls: CallFormat) -> list[str]:
    """Models leave out an outer tag, an id or a prefix."""
    atoms, first = Atoms([]), calls.firsts[0].strip()
    ways = [first]
    if NAME in first and len(split := atoms.split(first)) > 1:
        inner = first.removeprefix(split[0])
        is_outer = atoms.is_tag(split[0]) and inner.lstrip().startswith("<")
        ways += [inner] if is_outer and atoms.is_marked(inner.partition(NAME)[0]) else []
    for part in (f"[CALL_ID]{ID}", "[ARGS]", "functions."):
        ways += [way.replace(part, "") for way in ways if part in way]
    return [way for way in ways[1:] if not way.endswith(ID)]


def _harmony(form: ReplyFormat, thinking: Thinking) -> ReplyFormat:
    """A header has a channel, perhaps a tool and perhaps a type, in almost any order."""
    calls, to = form.calls, f" to=functions.{NAME}"
    if calls:
        heads = [f"{_CHANNEL}commentary{to}", f"{to}{_CHANNEL}commentary"]
        usual = [f"{h}{kind}{_MESSAGE}" for h in heads for kind in (f" {_TYPE}json", " json", "")]
        parts = (
            (_CHANNEL + FILLER, ""),
            (to, f" to={NAME}"),
            (FILLER, _CHANNEL + FILLER),
            (_TYPE + FILLER, ""),
        )
        strays = ["".join(header) + _MESSAGE for header in product(*parts)]
        firsts = tuple(dict.fromkeys([*calls.firsts, *usual]))
        calls = replace(calls, firsts=firsts, strays=tuple(strays), text_break=thinking.closer)
    others = (f"{_CHANNEL}final {_TYPE}{FILLER}{_MESSAGE}", f"{_CHANNEL}commentary{_MESSAGE}")
    return ReplyFormat(thinking, (*form.text_openers[:1], *others), form.text_closer, calls)
