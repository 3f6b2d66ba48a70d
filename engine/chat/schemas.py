"""Questions about a tool's JSON Schema, which may be as odd as a client likes."""

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from shoal.engine.chat.formats.description import JSON_TYPES
from shoal.engine.parsing import Json

_TYPE_OF = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_IMPLIED_BY = {"properties": "object", "items": "array"}


def type_of(value: object) -> str:
    return _TYPE_OF.get(type(value), "number")


def referred_to(reference: object, root: Json) -> object:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step) if isinstance(target, dict) else None
    return target


def branches(schemas: Iterable[object], root: Json) -> Iterator[Json]:
    """The schemas, and all that they refer to or combine, each once."""
    pending, seen = list(schemas), set()
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending.append(referred_to(schema.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += _listed(schema.get(keyword))


def types_of(schemas: Iterable[object], root: Json) -> frozenset[str]:
    """The types that any of them names. An integer is a number. Empty if they do not say."""
    types: list[object] = []
    for schema in branches(schemas, root):
        types += _listed(schema.get("type"))
        types += map(type_of, [schema["const"]] if "const" in schema else [])
        types += map(type_of, _listed(schema.get("enum")))
        types += ["null"] * (schema.get("nullable") is True)
        types += [
            kind for key, kind in _IMPLIED_BY.items() if key in schema and "type" not in schema
        ]
    types += ["number"] * ("integer" in types)
    return frozenset(kind for kind in JSON_TYPES if kind in types)


def members(schemas: Iterable[object], root: Json, key: str) -> list[object]:
    """The schemas of an object's value at `key`."""
    found = list(branches(schemas, root))
    named = [_properties(schema)[key] for schema in found if key in _properties(schema)]
    return named or [schema.get("additionalProperties") for schema in found]


def items(schemas: Iterable[object], root: Json, index: int) -> list[object]:
    return [
        [*_listed(schema.get("prefixItems"))[index:], schema.get("items")][0]
        for schema in branches(schemas, root)
    ]


def keys_of(root: Json) -> set[str]:
    return {key for schema in branches([root], root) for key in _properties(schema)}


def _properties(schema: Json) -> Json:
    return named if isinstance(named := schema.get("properties"), dict) else {}


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
