"""Merges `hf_overrides` into the values of a config.json, as an edit of that file would."""

import re
from collections.abc import Mapping
from typing import Any

from shoal.engine.errors import SetupError
from shoal.engine.mappings import merged_deeply

Values = Mapping[str, Any]

_TEXT = "text_config"
_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")
_OF_ANY_SCALING = ("rope_theta", "partial_rotary_factor")
_SCALED_LAYERS = "full_attention"  # where each kind of layer has parameters of its own
_ROPE_NUMBER = re.compile(r"(\w+_)?factor|rope_theta|beta_(fast|slow)|mscale\w*|original_max_\w+")
_NAMES_FILES = ("transformers_weights", "configuration_files")


def check_overrides(overrides: Values, trust_remote_code: bool) -> None:
    for name, value in overrides.items():
        if name == "auto_map" and value and not trust_remote_code:
            raise SetupError(
                "hf_overrides: auto_map names code to run; if you trust that code, pass "
                "--trust-remote-code"
            )
        if name in _NAMES_FILES:
            raise SetupError(f"hf_overrides: {name} chooses files, so only config.json can set it")
        if isinstance(value, str) and _ROPE_NUMBER.fullmatch(name):  # transformers lets it pass
            raise SetupError(f"hf_overrides: {name} must be a number, with no quotes")
        if isinstance(value, Mapping):
            check_overrides(value, trust_remote_code)


def with_overrides(saved: Values, overrides: Values) -> dict[str, Any]:
    """transformers has two spellings of some keys, and would prefer the file's in silence."""
    changes = dict(overrides)
    if isinstance(text := saved.get(_TEXT), Mapping):
        inner = {
            name: value
            for name, value in changes.items()
            if name in _ROPE or (name in text and name not in saved)
        }
        if isinstance(named := changes.get(_TEXT, {}), Mapping):
            saved = {**saved, _TEXT: with_overrides(text, {**inner, **named})}
            changes = {name: changes[name] for name in changes.keys() - {*inner, _TEXT}}
    if "torch_dtype" in changes:
        changes.setdefault("dtype", changes["torch_dtype"])
    if changes.get("auto_map", {}) is None:  # transformers fails on a null one
        changes["auto_map"], saved = {}, {**saved, "auto_map": None}
    rope = {name: changes.pop(name) for name in _ROPE if name in changes}
    return merged_deeply(_with_rope(saved, rope) if rope else saved, changes)


def _with_rope(saved: Values, changes: Values) -> dict[str, Any]:
    result = dict(saved)
    key = "rope_parameters" if saved.get("rope_parameters") else "rope_scaling"
    for name, value in changes.items():
        if name == "rope_theta":
            result[name] = value
            if not result.get(key):
                continue
            value = {name: value}
        elif value is None:
            value = {"rope_type": "default"}
        if not isinstance(value, Mapping):
            raise SetupError(f"hf_overrides: {name} must be a mapping")
        rope = result.get(key) or {}
        if _SCALED_LAYERS in rope or "sliding_attention" in value or _SCALED_LAYERS in value:
            by_layer = rope if key == "rope_parameters" else {_SCALED_LAYERS: rope}
            result.pop("rope_scaling", None)
            key = "rope_parameters"
            result[key] = _scaled_by_layer(by_layer, value)
        else:
            result[key] = _scaled(rope, value)
    if key == "rope_parameters":
        result.pop("rope_scaling", None)
    return result


def _scaled_by_layer(rope: Values, changes: Values) -> dict[str, Any]:
    if not all(isinstance(value, Mapping) for value in changes.values()):
        changes = {_SCALED_LAYERS: changes}
    return {**rope, **{kind: _scaled(rope.get(kind) or {}, changes[kind]) for kind in changes}}


def _scaled(rope: Values, changes: Values) -> dict[str, Any]:
    """Another kind of scaling inherits nothing that belonged to the old one."""
    kind = changes.get("rope_type", changes.get("type"))
    old_kind = rope.get("rope_type", rope.get("type", "default"))
    if (kind, old_kind) == (None, "default") and "factor" in changes:
        raise SetupError("hf_overrides: a rotary factor needs a rope_type, such as yarn")
    if kind in (None, old_kind):
        return {**rope, **changes}
    kept = {name: rope[name] for name in _OF_ANY_SCALING if name in rope}
    return {**kept, **changes, "rope_type": kind}
