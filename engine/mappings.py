"""Nested mappings of settings."""

from collections.abc import Mapping
from typing import Any


def merged_deeply(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings under one key are merged. Any other value of `above` replaces the one below."""
    result = dict(below)
    for key, value in above.items():
        both_nest = isinstance(value, Mapping) and isinstance(below.get(key), Mapping)
        result[key] = merged_deeply(below[key], value) if both_nest else value
    return result
