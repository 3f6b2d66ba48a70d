"""What is special about an option. A trait sits on the option's field, and others look for it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any


class Trait:
    pass


class NeedsTokenizer(Trait):
    """A checkpoint that has none refuses it."""


class CutsText(Trait):
    """It can end a reply anywhere, so it could break a structured output."""


class Compiled(Trait):
    """Preparing it may take long, so plain requests do not wait behind it."""


class Document(Trait):
    """It holds a client's own JSON, whose size and depth are checked before it is read."""


@dataclass(frozen=True)
class HoldsIds(Trait):
    """Each must be in the model's vocabulary."""

    ids: Callable[[Any], Iterable[int]]


@dataclass(frozen=True)
class Limit(Trait):
    """A server refuses a value whose `count` is over `limits.<key>`."""

    key: str
    unit: str
    count: Callable[[Any], int] = int


@dataclass(frozen=True)
class WireName(Trait):
    """What OpenAI's and vLLM's clients call it."""

    name: str


@dataclass(frozen=True)
class Rival(Trait):
    """The other option states the same limit, so whoever sets one inherits neither."""

    name: str


ONE_ID = HoldsIds(lambda token_id: [token_id])
IDS = HoldsIds(iter)
PHRASES = HoldsIds(chain.from_iterable)
BIASED_PHRASES = HoldsIds(lambda pairs: (i for phrase, _ in pairs for i in phrase))
