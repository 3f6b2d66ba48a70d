"""Questions about a tool's JSON Schema, which may be as odd as a client likes."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from shoal.engine.chat.formats.description import JSON_TYPES
from shoal.engine.parsing import Json

_TYPE_OF = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_DEFINITIONS = ("$defs", "definitions")
_DATA = ("const", "enum", "default", "examples", "properties")
_MAX_ITEMS = 8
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


class ValueSchema(NamedTuple):
    """What may stand at one place in a tool's arguments: a value of any of `schemas`."""

    schemas: list[object]
    root: Json

    def types(self) -> frozenset[str]:
        """An integer counts as a number. Empty if the schemas do not say."""
        named = [kind for schema in self._branches() for kind in _own_types(schema)]
        named += ["number"] if "integer" in named else []
        return frozenset(kind for kind in JSON_TYPES if kind in named)

    def keys(self) -> set[str]:
        return {key for schema in self._branches() for key in _properties(schema)}

    def member(self, key: str) -> "ValueSchema":
        found = list(self._branches())
        named = [_properties(schema)[key] for schema in found if key in _properties(schema)]
        return ValueSchema(named or [each.get("additionalProperties") for each in found], self.root)

    def item(self, index: int) -> "ValueSchema":
        own = [
            [*_listed(schema.get("prefixItems"))[index:], schema.get("items")][0]
            for schema in self._branches()
        ]
        return ValueSchema(own, self.root)

    def lists(self, text: str) -> bool:
        return any(text in (_choices(schema) or ()) for schema in self._branches())

    def fits(self, data: str) -> bool:
        """Roughly whether some JSON text is valid: by types and choices, one level down."""
        try:
            value = json.loads(data)
        except (ValueError, RecursionError):  # such as an integer with thousands of digits
            return False
        items = value[:_MAX_ITEMS] if isinstance(value, list) else []
        return self._admits(value) and all(self.item(i)._admits(v) for i, v in enumerate(items))

    def _admits(self, value: object) -> bool:
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        kinds = [type_of(value), *(["integer"] if is_whole else [])]
        typed = [schema for schema in self._branches() if _own_types(schema)]
        return not typed or any(
            any(kind in _own_types(schema) for kind in kinds)
            and value in (_choices(schema) or [value])
            for schema in typed
        )

    def _branches(self) -> Iterator[Json]:
        """The schemas, and all that they refer to or combine, each once."""
        pending, seen = list(self.schemas), set()
        while pending:
            schema = pending.pop()
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                pending.append(referred_to(schema.get("$ref"), self.root))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    pending += _listed(schema.get(keyword))


def standalone(schema: Json, root: Json, prefix: str = "part") -> Json:
    """A part of `root` as a schema of its own, with all that it refers to."""
    targets: dict[str, str] = {}
    pending: list[str] = []

    def moved(value: object) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        if not isinstance(value, dict):
            return value
        copy = {k: v if k in _DATA else moved(v) for k, v in value.items() if k not in _DEFINITIONS}
        if referred_to(reference := value.get("$ref"), root) is not None:
            if reference not in targets:
                targets[str(reference)] = f"{prefix}_{len(targets)}"
                pending.append(str(reference))
            copy["$ref"] = f"#/$defs/{targets[str(reference)]}"
        if isinstance(named := value.get("properties"), dict):  # whose keys are no keywords
            copy["properties"] = {key: moved(item) for key, item in named.items()}
        return copy

    whole: Json = moved(schema)
    definitions = {}
    while pending:
        reference = pending.pop()
        definitions[targets[reference]] = moved(referred_to(reference, root))
    return whole | {"$defs": definitions} if definitions else whole


def _own_types(schema: Json) -> list[object]:
    implied = [kind for key, kind in _IMPLIED_BY.items() if key in schema]
    nullable = ["null"] if schema.get("nullable") is True else []
    return [
        *(_listed(schema.get("type")) or implied),
        *map(type_of, _choices(schema) or ()),
        *nullable,
    ]


def _choices(schema: Json) -> list[object] | None:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum")) or None


def _properties(schema: Json) -> Json:
    return named if isinstance(named := schema.get("properties"), dict) else {}


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
