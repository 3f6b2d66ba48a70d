"""Builds a settings model from flags, `SHOAL_*` variables and a YAML file, in that precedence."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from shoal.cluster.config.yaml_file import NO_SECRET, KeyPath, Layer, is_secret, read_file
from shoal.engine.errors import SetupError

Settings = TypeVar("Settings", bound=BaseModel)

# For a Service named shoal or shoal-grpc, Kubernetes sets SHOAL_PORT or SHOAL_GRPC_PORT to this.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


def load_config(
    model: type[Settings],
    file: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Validate the merged settings, or raise a `SetupError` that says where the fault is.

    A flag that is None or an empty list was not given. A secret that is given is never empty.
    """
    return validate_settings(model, merge_settings(model, file, flags, environ))


def merge_settings(
    model: type[BaseModel],
    file: Path | None,
    flags: Mapping[str, Any] | None,
    environ: Mapping[str, str] = os.environ,
) -> Layer:
    merged = Layer() if file is None else read_file(file, model)
    for layer in (_from_environment(model, environ), _from_flags(flags or {})):
        for key, value in layer.values.items():
            # Tenants' keys come from a variable, and their limits from a file.
            merged.values[key] = _over(value, merged.values.get(key), 1 + is_secret(model, key))
        merged.origins |= layer.origins
    return merged


def validate_settings(model: type[Settings], merged: Layer) -> Settings:
    try:
        return model.model_validate(merged.values)
    except ValidationError as error:
        raise SetupError(_explain(error, merged.origins)) from None


def _over(value: Any, below: Any, depth: int) -> Any:
    if not (depth and isinstance(value, dict) and isinstance(below, dict)):
        return value
    return below | {key: _over(item, below.get(key), depth - 1) for key, item in value.items()}


def _from_flags(flags: Mapping[str, Any]) -> Layer:
    given = {key: value for key, value in flags.items() if value not in (None, [], ())}
    return Layer(given, {(key,): f"--{key.replace('_', '-')}" for key in given})


def _from_environment(model: type[BaseModel], environ: Mapping[str, str]) -> Layer:
    layer = Layer()
    for key in model.model_fields:
        name = f"SHOAL_{key.upper()}"
        text = environ.get(name, "").strip()
        if name in environ and not text.strip("[]{} ") and is_secret(model, key):
            raise SetupError(f"{name} {NO_SECRET}")
        if not text or _SERVICE_LINK.match(text):
            continue
        layer.values[key], layer.origins[(key,)] = text, name
        if text[0] in "[{":
            with suppress(ValueError):  # a chat template begins the same way
                layer.values[key] = json.loads(text)
                if isinstance(layer.values[key], dict):
                    layer.origins |= {(key, inner): name for inner in layer.values[key]}
    return layer


def _explain(error: ValidationError, origins: Mapping[KeyPath, str]) -> str:
    """One line on the first fault. It never quotes the value, which may be a secret."""
    fault = error.errors(include_url=False)[0]
    path = tuple(str(part) for part in fault["loc"] if "[" not in str(part))
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing" and len(path) == 1:
        key = path[0]
        return f"no {key} given: name it on the command line, in SHOAL_{key.upper()} or in --config"
    for length in range(len(path), 0, -1):
        if origin := origins.get(path[:length]):
            names_the_key = length == 1 and origin.startswith(("--", "SHOAL_"))
            where = origin if names_the_key else f"{origin}: {'.'.join(path[:length])}"
            return f"{where}: {message}"
    return f"{'.'.join(path)}: {message}" if path else message
