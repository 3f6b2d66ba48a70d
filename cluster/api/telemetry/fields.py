"""Which field a refusal is about. Only Shoal's own names are given, so no user's text is logged."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from pydantic import BaseModel

from shoal.engine.options.foreign import REFUSED
from shoal.engine.options.model import Options, StructuredOutput
from shoal.engine.parsing import WireModel
from shoal.protos import generation_pb2 as pb

_PATH = re.compile(r"[a-z_][\w.]*", re.ASCII)
_LISTS = ("messages", "tools", "tool_calls", "input", "content")


def field_at_fault(message: str) -> str:
    """Most messages start with it. The others name it further on."""
    if message.startswith("unknown option"):
        return "(unknown)"
    known = _known_names()
    head, colon, rest = message.partition(": ")
    if rest.startswith("not supported;") and head.isidentifier():
        return head
    if colon and _PATH.fullmatch(head):
        parts = [
            part if part in known or (part.isdecimal() and before in _LISTS) else "*"
            for before, part in pairwise(["", *head.split(".")])
        ]
        return "(unknown)" if parts == ["*"] else ".".join(parts)
    words = [word.strip(".") for word in _PATH.findall(message)]
    named = [
        word for index, word in enumerate(words) if word in known and ("_" in word or not index)
    ]
    return next(iter(named), "prompt" if "prompt" in words else "(body)")


@cache
def _known_names() -> set[str]:
    models: list[type[BaseModel]] = [Options, StructuredOutput, *_descendants(WireModel)]
    names = {field.alias or name for each in models for name, field in each.model_fields.items()}
    messages = pb.DESCRIPTOR.message_types_by_name.values()
    return {*names, *REFUSED, *(field.name for message in messages for field in message.fields)}


def _descendants(model: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for child in model.__subclasses__():
        yield child
        yield from _descendants(child)
