"""The kinds of row that the table of vLLM's flags has."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Given = Mapping[str, Any]  # every setting that was written, before translation


@dataclass(frozen=True)
class Effect:
    """What a flag comes to in Shoal."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)


AS_IT_IS = Effect(note="not needed: it asks for what Shoal does anyway")


@dataclass(frozen=True)
class FlagRow:
    """`usage` lists flags between commas, each with its short forms and what follows it.

    As in `--one|-o N, --switch, --several WORD..., --mapping JSON`.
    """

    usage: str
    meaning: str  # for the docs
    effect: Callable[[Any, Given], Effect]  # raises `ValueError` with the reason for a refusal
    is_fallback: bool = False  # any other setting beats it, wherever that was written
    part_of: str = ""  # it stands for this dotted name


def nested(path: list[str], value: Any) -> Any:
    return {path[0]: nested(path[1:], value)} if path else value


def sets(
    usage: str, key: str, convert: Callable[[Any], Any] = lambda value: value, remark: str = ""
) -> FlagRow:
    """One of Shoal's keys, which may be dotted, takes the value."""
    return FlagRow(
        usage,
        f"`{key}`. {remark}" if remark else f"`{key}`",
        lambda value, _: Effect(nested(key.split("."), convert(value))),
    )


def part_of(usage: str, dotted: str) -> FlagRow:
    return FlagRow(usage, f"The same as `{dotted}`", lambda *_: Effect(), part_of=dotted)


def exports(usage: str, variable: str) -> FlagRow:
    def effect(value: Any, _: Given) -> Effect:
        if str(value).lower() in ("", "true", "false"):  # in YAML, whether to use the saved token
            return Effect()
        note = f"sets {variable}, which the nodes of a joined Ray cluster need for themselves"
        return Effect(note=note, variables={variable: os.path.expanduser(str(value))})

    return FlagRow(usage, f"Sets `{variable}` on this machine", effect)


def unneeded(usage: str, why: str) -> FlagRow:
    """Passing over these changes no answer and opens nothing."""
    return FlagRow(usage, f"Not needed: {why}", lambda *_: Effect(note=f"not needed: {why}"))


def refused(usage: str, why: str, but: str = "") -> FlagRow:
    """`but` lists the values that ask for what Shoal does anyway. So does a switch that is off."""

    def effect(value: Any, _: Given) -> Effect:
        if value is False or str(value).lower().removesuffix(".0") in but.split():
            return AS_IT_IS
        raise ValueError(why)

    unless = f", but for {', '.join(f'`{value}`' for value in but.split())}" if but else ""
    return FlagRow(usage, f"Refused{unless}: {why}", effect)
