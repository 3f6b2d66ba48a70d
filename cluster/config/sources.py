"""Builds a settings model from flags, `SHOAL_*` variables and a YAML file, in that precedence."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from shoal.cluster.config.layer import KeyPath, Layer, located
from shoal.cluster.config.translation import translate
from shoal.cluster.config.yaml_file import NO_SECRET, is_secret, read_file
from shoal.engine.errors import SetupError

Settings = TypeVar("Settings", bound=BaseModel)

logger = logging.getLogger("shoal")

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
    return merge_layers(model, [*read_layers(model, file, environ), _from_flags(flags or {})])


def read_layers(
    model: type[BaseModel], file: Path | None, environ: Mapping[str, str] = os.environ
) -> list[Layer]:
    """Those under the flags, the weakest first."""
    return [Layer() if file is None else read_file(file, model), _from_environment(model, environ)]


def merge_layers(model: type[BaseModel], layers: Sequence[Layer]) -> Layer:
    merged = Layer()
    for precedence, layer in enumerate(layers):
        for key, value in layer.values.items():
            # Tenants' keys come from a variable, and their limits from a file.
            depth = (key in model.model_fields) + is_secret(model, key)
            merged.values[key] = _over(value, merged.values.get(key), depth)
            merged.precedence[key] = precedence
        merged.origins |= layer.origins
        merged.faults += layer.faults
    return merged


def validate_settings(
    model: type[Settings], merged: Layer, note: Callable[[str], object] = logger.warning
) -> Settings:
    """Raises one `SetupError` for all that is wrong. Some of vLLM's flags set a variable."""
    translation = translate(merged)
    layer = translation.layer
    try:
        settings = model.model_validate(layer.values)
    except ValidationError as error:
        raise _listing([*layer.faults, *_explain(error, layer)]) from None
    if layer.faults:
        raise _listing(layer.faults)
    os.environ.update(translation.variables)
    for text in translation.notes:
        note(text)
    return settings


def _listing(faults: Sequence[str]) -> SetupError:
    if len(faults) == 1:
        return SetupError(faults[0])
    return SetupError(" ".join(f"[{number}] {fault}" for number, fault in enumerate(faults, 1)))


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


def _explain(error: ValidationError, layer: Layer) -> Iterable[str]:
    """The first fault of each key. It never quotes the value, which may be a secret."""
    by_key: dict[KeyPath, str] = {}
    for fault in error.errors(include_url=False):
        path = tuple(str(part) for part in fault["loc"] if "[" not in str(part))
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] != "missing" or len(path) != 1:
            key = path[:3] if path[:1] == ("models",) else path[:1]
            by_key.setdefault(key, _placed(message, path, layer.origins))
        elif not layer.faults:  # a flag that is not known may have taken it for its value
            by_key[path] = (
                f"no {path[0]} given: name it on the command line, "
                f"in SHOAL_{path[0].upper()} or in --config"
            )
    return by_key.values()


def _placed(message: str, path: KeyPath, origins: Mapping[KeyPath, str]) -> str:
    for length in range(len(path), 0, -1):
        if origin := origins.get(path[:length]):
            name = ".".join(path[:length])
            return f"{located(origin, name) if length == 1 else f'{origin}: {name}'}: {message}"
    return f"{'.'.join(path)}: {message}" if path else message
