"""Writes shoal/values.schema.json, from Shoal's config model and the chart's values.yaml."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from shoal.cluster.config.model import Config
from shoal.engine.options.model import Options, having
from shoal.engine.options.traits import WireName

Schema = dict[str, Any]

CHART = Path(__file__).parent / "shoal"

_TEXT: Schema = {"type": "string"}
_LABELS: Schema = {"type": "object", "additionalProperties": _TEXT}
_SIZE: Schema = {"type": "string", "pattern": r"^\s*\d*\.?\d+\s*([kKmMgGtT][iI]?)?[bB]?\s*$"}
_DECIMAL = r"^-?\d*\.?\d+([eE][-+]?\d+)?$"


def _section(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


# By a value's last names, where its default does not tell what it may be.
_CHART_VALUES: dict[str, Schema] = {
    ".resources": _section({"requests": {"type": "object"}, "limits": {"type": "object"}}),
    ".podSecurityContext": {"type": "object"},
    ".securityContext": {"type": "object"},
    ".labels": _LABELS,
    ".annotations": _LABELS,
    ".podLabels": _LABELS,
    ".podAnnotations": _LABELS,
    ".nodeSelector": _LABELS,
    ".env": {
        "type": "array",
        "items": _section({"name": _TEXT, "value": _TEXT, "valueFrom": {"type": "object"}})
        | {"required": ["name"]},
    },
    ".fullnameOverride": {"type": "string", "pattern": "^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$"},
    ".image.tag": {"type": ["string", "integer"]},
    ".image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    ".maxRanksPerPod": {"type": "integer", "minimum": 1},
    ".service.type": {"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
    ".upgrade.strategy": {"enum": ["NewCluster", "None"]},
    ".timeToFirstTokenSeconds": {"type": ["number", "string"], "pattern": _DECIMAL},
}


def values_schema() -> Schema:
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    properties = {name: _like(value, f".{name}") for name, value in values.items()}
    properties["config"] = _config_schema()
    properties["workerOverrides"]["additionalProperties"] = properties["worker"]
    properties["global"] = {"type": "object"}  # Helm gives it to subcharts
    return {"$schema": "http://json-schema.org/draft-07/schema#", **_section(properties)}


def _like(default: object, path: str) -> Schema:
    """The schema of values that look like `default`."""
    for ending, schema in _CHART_VALUES.items():
        if path.endswith(ending):
            return schema
    match default:
        case dict() if default:
            return _section({key: _like(value, f"{path}.{key}") for key, value in default.items()})
        case bool():
            return {"type": "boolean"}
        case int():
            return {"type": "integer", "minimum": 0}
        case str():
            return _TEXT
    return {"type": "array" if isinstance(default, list) else "object"}


def _config_schema() -> Schema:
    """The model's schema, and what its validators add, which pydantic cannot describe."""
    whole = Config.model_json_schema()
    schema: Schema = _for_helm(whole, whole["$defs"])
    keys = schema["properties"]
    limits = keys["limits"]["properties"]
    for name in limits:
        if name.endswith("_size"):
            _as_size(limits[name])
    keys["port"]["minimum"] = keys["grpc_port"]["minimum"] = 1024  # pods are not root
    entry = keys["models"]["items"]
    for each in (keys, entry["properties"]):
        _as_validators_read(each)
    entry["type"] = ["object", "string"]
    return schema


def _as_validators_read(keys: dict[str, Schema]) -> None:
    """The keys of a model, at the top level or in an entry of `models`."""
    for name, key in keys.items():
        if name.endswith(("_memory", "memory_limit")):
            _as_size(key)
        elif key.get("type") == "array" and name != "models":
            key["type"] = ["array", "string", "integer"]  # one string will do, with commas
        elif "off" in key.get("enum", ()):
            del key["type"]
            key["enum"].append(False)  # as Helm reads a bare `off`
    del keys["model"]["minLength"]  # the templates explain an empty one
    keys["block_size"]["enum"] = [size for size in range(1025) if _allows(block_size=size)]
    for name, least in ("replicas", 1), ("prefill_replicas", 0):
        keys[name]["anyOf"] = [
            {"type": "integer", "minimum": least},
            {"type": "string", "pattern": r"^\s*\d{1,5}\s*(:\s*\d{1,5}\s*)?$"},
        ]
    options = sorted({*Options.model_fields, *(wire.name for _, wire in having(WireName))})
    keys["generation_defaults"]["anyOf"] = [_section({name: {} for name in options}), _TEXT]


def _as_size(key: Schema) -> None:
    key.pop("type", None)
    key["anyOf"] = [{"type": ["integer", "null"], "minimum": 1}, _SIZE]


def _allows(**settings: Any) -> bool:
    try:
        Config(model="any", **settings)
    except ValidationError:
        return False
    return True


def _for_helm(node: Any, definitions: Schema) -> Any:
    """Inline the references, drop the noise, and allow the text that `--set` makes of 0.5."""
    if isinstance(node, list):
        return [_for_helm(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]] | node
    dropped = ("$ref", "$defs", "title", "default", "required", "format", "properties")
    schema = {key: _for_helm(node[key], definitions) for key in node if key not in dropped}
    if "properties" in node:
        fields = node["properties"].items()
        schema["properties"] = {name: _for_helm(field, definitions) for name, field in fields}
    if schema.get("type") == "number":
        is_share = schema.get("maximum", schema.get("exclusiveMaximum")) == 1
        pattern = r"^(0?\.\d+|1\.0+)$" if is_share else _DECIMAL.replace("-?", "", 1)
        schema |= {"type": ["number", "string"], "pattern": pattern}
    return schema


if __name__ == "__main__":
    (CHART / "values.schema.json").write_text(json.dumps(values_schema(), indent=2) + "\n")
