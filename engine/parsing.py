"""Turns a client's JSON into typed values, or into one line that names the field at fault."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import describe

Json = dict[str, Any]


def _whole(value: object) -> object:
    """JSON does not tell 16.0 from 16."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class WireModel(BaseModel):
    """Part of a request. Types are not coerced, null means unset, and no field is unknown."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        return {name: _whole(value) for name, value in values.items() if value is not None}


W = TypeVar("W", bound=WireModel)


def validated(kind: type[W], values: object, path: str = "") -> W:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InvalidRequest(f"{path}.{describe(error)}" if path else describe(error)) from None


def json_object(text: str | bytes, name: str) -> Json:
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise InvalidRequest(f"{name} is nested too deeply") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{name} must be a JSON object")
    return value
