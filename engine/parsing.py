"""Turns a client's JSON into typed values, or into one line that names the field at fault."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import describe

Json = dict[str, Any]

_UNPAIRED = re.compile(r"\\u(?<!\\\\u)[dD][89abAB]\w\w(?!\\u[dD][c-fC-F])")
_HALF_CHARACTER = "a \\u escape is half of a surrogate pair, so a text was cut inside a character"


def _whole(value: object) -> object:
    """JSON does not tell 16.0 from 16."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _describe_extras(schema: Json, kind: type[Any]) -> None:
    schema["additionalProperties"] = kind.IGNORES_UNKNOWN or bool(kind.NOTES)


@dataclass(frozen=True, slots=True)
class Tolerance:
    """Whether unknown fields are ignored. `note` hears the kind and name of all that is."""

    ignores_unknown: bool = False
    note: Callable[[str, str], None] = lambda kind, name: None


STRICT = Tolerance()


class WireModel(BaseModel):
    """Part of a request. Types are not coerced, null means unset, and unknown fields are refused
    unless a `Tolerance` says otherwise."""

    IGNORES_UNKNOWN: ClassVar[bool] = False  # under any tolerance
    NOTES: ClassVar[frozenset[str]] = frozenset()  # fields that are always ignored
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {}  # fields that are never ignored, and why

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, json_schema_extra=_describe_extras
    )

    @classmethod
    def takes_extra(cls, name: str) -> bool:
        """Whether a field that is not declared has a meaning all the same."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, values: object, info: ValidationInfo) -> object:
        if not isinstance(values, Mapping):
            return values
        tolerance: Tolerance = info.context or STRICT
        given = {name: _whole(value) for name, value in values.items() if value is not None}
        ignores = cls.IGNORES_UNKNOWN or tolerance.ignores_unknown
        for name in given.keys() - _declared(cls):
            if name in cls.UNSUPPORTED:
                if given.pop(name):
                    raise ValueError(f"{name}: not supported; {cls.UNSUPPORTED[name]}")
            elif name in cls.NOTES or (ignores and not cls.takes_extra(name)):
                del given[name]
                tolerance.note("field", name)
        return given


class OpenModel(WireModel):
    """Part of a protocol whose clients add fields faster than a server can learn them."""

    IGNORES_UNKNOWN = True


@cache
def _declared(kind: type[WireModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


W = TypeVar("W", bound=WireModel)


def validated(kind: type[W], values: object, path: str = "", tolerance: Tolerance = STRICT) -> W:
    try:
        return kind.model_validate(values, context=tolerance)
    except ValidationError as error:
        raise InvalidRequest(f"{path}.{describe(error)}" if path else describe(error)) from None


def _has_half_a_pair(text: str | bytes) -> bool:
    """Clients that cut text by UTF-16 units send one, and msgspec calls the JSON truncated."""
    text = text if isinstance(text, str) else text.decode("latin-1")
    return _UNPAIRED.search(text) is not None


def json_object(text: str | bytes, name: str) -> Json:
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise InvalidRequest(f"{name} is nested too deeply") from None
    except (msgspec.DecodeError, ValueError) as error:
        cause = _HALF_CHARACTER if _has_half_a_pair(text) else error
        raise InvalidRequest(f"{name} is not valid JSON: {cause}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{name} must be a JSON object")
    return value
