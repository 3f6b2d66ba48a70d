"""Gives up what no grammar can express of a schema that is not strict, and as little as it can."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from shoal.engine.parsing import Json

Fault = Callable[[Json], str | None]  # why a schema has no grammar

_MAPS = ("properties", "$defs", "definitions", "patternProperties")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_STRUCTURE = {*_MAPS[:3], *_NESTED[:5], "type", "required", "enum", "const", "$ref"}
_SEARCH_S = 10  # for one request; after that, whatever is left gets the weakest schema


class Lenience:
    """One request's."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + _SEARCH_S

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def most_of(self, schema: Json, fault: Fault) -> Json:
        for weaker in self._weakenings(schema, fault):
            if self.has_time and fault(weaker) is None:
                return weaker
        kind = schema.get("type")
        return {"type": kind} if kind in ("object", "array", "string") else {"title": "any"}

    def _weakenings(self, schema: Json, fault: Fault) -> Iterator[Json]:
        def is_usable(part: Json) -> bool:
            wrapped = {"type": "object", "properties": {"part": part}, "required": ["part"]}
            return self.has_time and fault(wrapped) is None

        def without_faulty(part: Json) -> Json:
            """Tries each limit of a string or a number by itself."""
            kept = dict(part)
            for keyword in part.keys() & {"pattern", "format", "multipleOf", "patternProperties"}:
                kind = {"multipleOf": "number", "patternProperties": "object"}.get(
                    keyword, "string"
                )
                if not is_usable({"type": kind, keyword: part[keyword]}):
                    del kept[keyword]
            if "patternProperties" in part.keys() - kept.keys():
                kept.pop("additionalProperties", None)
            if not str(part.get("$ref", "#")).startswith("#"):
                del kept["$ref"]
            if isinstance(kept.get("items"), list):  # a tuple, in an older draft
                kept["prefixItems"] = kept.pop("items")
            return {key: value for key, value in kept.items() if not _is_old_bound(key, value)}

        yield schema
        yield (schema := _mapped(schema, without_faulty))
        if isinstance(named := schema.get("properties"), dict):

            def most_of_one(key: str, part: object) -> object:
                for weaker in (part, _mapped(part, _structure)):
                    alone = schema | {"properties": {key: weaker}, "required": [key]}
                    if self.has_time and fault(alone) is None:
                        return weaker
                return {}

            yield (
                schema := schema | {"properties": {k: most_of_one(k, v) for k, v in named.items()}}
            )
        yield _mapped(schema, _structure)


def _structure(schema: Json) -> Json:
    return {keyword: value for keyword, value in schema.items() if keyword in _STRUCTURE}


def _is_old_bound(keyword: str, value: object) -> bool:
    return keyword in ("exclusiveMinimum", "exclusiveMaximum") and isinstance(value, bool)


def _mapped(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Change a schema and every schema within it."""
    if isinstance(schema, list):
        return [_mapped(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    changed = change(schema)
    for keyword, value in changed.items():
        if keyword in _MAPS and isinstance(value, dict):
            changed[keyword] = {name: _mapped(item, change) for name, item in value.items()}
        elif keyword in _NESTED:
            changed[keyword] = _mapped(value, change)
    return changed
