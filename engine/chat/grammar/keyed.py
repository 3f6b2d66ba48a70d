"""The grammar of arguments that are written one by one, from a tool's schema."""

import json
from collections.abc import Iterator
from itertools import islice, product

from shoal.engine.chat.formats.atoms import leading_space
from shoal.engine.chat.formats.description import JSON_TYPES, KEY, KeyedArguments, ValueForm
from shoal.engine.chat.grammar.strings import string_terminal
from shoal.engine.chat.grammar.writer import ANY, LarkWriter
from shoal.engine.chat.schemas import referred_to, standalone, type_of
from shoal.engine.parsing import Json
from shoal.engine.text.lark import literal

_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_BEYOND_OBJECTS = {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
_BEYOND_OBJECTS |= {"dependentRequired", "dependentSchemas", "dependencies", "enum", "const"}
_BEYOND = _BEYOND_OBJECTS | {"uniqueItems", "contains"}
_NOTES = {"title", "description", "default", "examples", "discriminator", "$defs", "definitions"}
_WORDS = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}
_ANY_KEY = r"/[A-Za-z_][A-Za-z0-9_.\-]{0,63}/"
_MAX_TRACKED = 63  # keys, each a bit of a rule's parameter
_MAX_DEPTH = 16
_MAX_LEAVES = 1024
_MAX_VISITS = 200_000  # references can make a small schema mean a vast one

Written = tuple[str, str]  # the markup that opens a value, and the rules for the rest


class KeyedGrammar:
    """For one tool. It raises `ValueError` for what it cannot express."""

    def __init__(self, lark: LarkWriter, syntax: KeyedArguments, root: Json, strict: bool) -> None:
        self._lark, self._syntax, self._root, self._strict = lark, syntax, root, strict
        self._nested: dict[tuple[str, str], str] = {}
        self._num_visits = 0
        self._forms = [form for form in syntax.forms if not _is_a_slip(form, syntax)]

    def arguments(self) -> str:
        leaves = list(self._leaves(self._root))
        for leaf in leaves if self._strict else ():
            for keyword in leaf.keys() & (_COMBINING | _BEYOND_OBJECTS):
                raise ValueError(f"{keyword} cannot be enforced in this model's format")
        return self._lark.either([self._members(leaf) for leaf in leaves])

    def _leaves(self, schema: object, depth: int = 0) -> Iterator[Json]:
        """Its alternatives, with references followed and plain siblings merged in."""
        self._num_visits += 1
        if self._num_visits > _MAX_VISITS:
            raise ValueError("it has too many alternatives")
        if not isinstance(schema, dict):
            yield from [{}] * (schema is not False)
            return
        keyword = next((k for k in ("$ref", "allOf", "anyOf", "oneOf") if k in schema), "")
        inner = schema.get(keyword)
        inner = [referred_to(inner, self._root)] if keyword == "$ref" else inner
        rest = {key: value for key, value in schema.items() if key not in {keyword, *_NOTES}}
        if not isinstance(inner, list) or None in inner or depth > _MAX_DEPTH:
            yield schema
            return
        found = [list(islice(self._leaves(each, depth + 1), _MAX_LEAVES)) for each in inner]
        ways = product(*found) if keyword == "allOf" else ([leaf] for own in found for leaf in own)
        merged = [_merged([*parts, rest]) for parts in islice(ways, _MAX_LEAVES)]
        is_whole = None not in merged and len(merged) < _MAX_LEAVES
        yield from [leaf or {} for leaf in merged] if is_whole else [schema]

    def _members(self, schema: Json) -> str:
        """Keys come in any order, since templates differ in theirs, and each at most once."""
        lark, named, required = self._lark, schema.get("properties"), schema.get("required")
        named = named if isinstance(named, dict) else {}
        required = [k for k in required if isinstance(k, str)] if isinstance(required, list) else []
        others, required = schema.get("additionalProperties", True), list(dict.fromkeys(required))
        if len(required) > _MAX_TRACKED:
            raise ValueError(f"at most {_MAX_TRACKED} arguments can be required")
        keys = [literal(key) for key in dict.fromkeys([*required, *named])]
        schemas = [named.get(json.loads(key), others) for key in keys]
        if others is not False and KEY not in self._syntax.forms[0].closer:
            known = f" & ~({' | '.join(keys)})" if keys else ""
            keys, schemas = [*keys, f"({_ANY_KEY}{known})"], [*schemas, others]
        rest = lark.new_name()
        firsts, laters = [""] * (not required), [f'"" %if is_ones([0:{len(required)}])']
        laters = laters if required else ['""']
        for bit, (key, member) in enumerate(zip(keys, schemas, strict=True)):
            is_tracked = bit < _MAX_TRACKED and key.startswith('"')
            for opener, value in self._values(member, {KEY: key}):
                first, later = (
                    lark.markup(s + opener, {KEY: key}) for s in ("", self._syntax.separator)
                )
                firsts.append(f"{first} {value} {rest}::{hex(is_tracked << bit)}")
                state = f"set_bit({bit}) %if bit_clear({bit})" if is_tracked else "_"
                laters.append(f"{later} {value} {rest}::{state}")
        if len(laters) == 1:
            return lark.either(firsts)
        lark.define(f"{rest}::_", "\n | ".join(laters))
        return lark.either(firsts)

    def _values(self, schema: object, fill: dict[str, str]) -> Iterator[Written]:
        for leaf in self._leaves(schema):
            listed = [leaf["const"]] if "const" in leaf else leaf.get("enum")
            declared = leaf.get("type", JSON_TYPES)
            declared = [*(declared if isinstance(declared, list | tuple) else [declared])]
            declared += ["null"] * (leaf.get("nullable") is True)
            for kind in dict.fromkeys(map(str, declared)):
                family = "number" if kind == "integer" else kind
                own = {k: v for k, v in leaf.items() if k not in {"const", *_NOTES}} | {
                    "type": kind
                }
                if isinstance(listed, list):
                    own["enum"] = [value for value in listed if type_of(value) == family]
                forms = [form for form in self._forms if family in form.types]
                for form in forms if own.get("enum", True) else ():
                    if family == "string":
                        yield self._string(form, own, fill)
                    else:
                        yield (
                            form.opener,
                            f"{self._data(own)} {self._lark.markup(form.closer, fill)}",
                        )

    def _string(self, form: ValueForm, schema: Json, fill: dict[str, str]) -> Written:
        lark, stopper = self._lark, form.closer.strip() or form.closer
        if form.is_escaped and stopper[0] == '"':
            rest = f"{self._json(schema)} {lark.markup(form.closer[1:], fill)}"
            return form.opener.removesuffix('"'), rest
        for keyword in schema.keys() & _COMBINING if self._strict else ():
            raise ValueError(f"{keyword} cannot be enforced on a string in this model's format")
        text = string_terminal(schema, strict=self._strict)
        if "enum" in schema:
            text = " | ".join(map(literal, schema["enum"]))
        if text == ANY and len(stopper) > 1:
            return form.opener, lark.text_until(form.closer, fill=fill)
        if not schema.keys() & {"enum", "pattern", "format"} and len(stopper) > 1:
            padded = f"({text}) {literal(leading_space(form.closer))}".removesuffix(' ""')
            return form.opener, lark.text_until(form.closer, padded, fill)
        if form.is_escaped:
            plain = r"/([^'\\\n]|\\[nt'\\])*/" if text == ANY else rf"({text}) & /[^'\\\n]*/"
            return form.opener, lark.markup(form.closer, before=f"({plain})")
        ending = literal(stopper) + (" /[,)]/" if stopper in "'\"" else "")
        body = f"(({text}) & ~({ANY} {ending} {ANY}))"
        return form.opener, lark.markup(form.closer, fill, before=body)

    def _data(self, schema: Json) -> str:
        kind, syntax = schema["type"], self._syntax
        if kind in _WORDS and not schema.keys() & {"enum", *_COMBINING}:
            return self._lark.terminal(_WORDS[kind])
        is_plain = not (self._strict and schema.keys() & _BEYOND) and not schema.keys() & _COMBINING
        is_open = kind == "object" and "properties" not in schema  # a tag cannot repeat a free key
        has_own_way = syntax.inner_quote or (syntax.item_key and not is_open)
        if not (has_own_way and kind in ("object", "array") and is_plain):
            return self._json(schema)  # which the reader takes in any format
        identity = kind, json.dumps(schema)
        if identity not in self._nested:  # a schema may hold itself
            name = self._nested[identity] = self._lark.new_name()
            body = self._members(closed(schema)) if kind == "object" else self._items(schema)
            left, right = ('"{"', '"}"') if kind == "object" else ('"["', '"]"')
            self._lark.define(name, body if syntax.item_key else f"{left} {body} {right}")
        return self._nested[identity]

    def _items(self, schema: Json) -> str:
        lark, comma = self._lark, "" if self._syntax.item_key else '","'
        fixed, least, most = (schema.get(key) for key in ("prefixItems", "minItems", "maxItems"))
        fixed, least, others = fixed or [], least or 0, schema.get("items", True)
        if not (
            isinstance(fixed, list) and isinstance(least, int) and isinstance(most, int | None)
        ):
            raise ValueError("prefixItems, minItems or maxItems has the wrong type")
        if isinstance(others, list):
            raise ValueError("items must be one schema; use prefixItems")
        most = len(fixed) if others is False else most
        fixed = (fixed or [others])[:most]
        rest = ""
        if most is None or most > len(fixed):
            counts = f"{max(least - len(fixed), 0)},{'' if most is None else most - len(fixed)}"
            rest = f"{lark.rule(f'{comma} {self._item(others)}')}{{{counts}}}"
        for index in reversed(range(len(fixed))):
            item = f"{comma if index else ''} {self._item(fixed[index])} {rest}"
            rest = lark.either([item, *[""] * (index >= least)])
        return lark.either([rest])

    def _item(self, schema: object) -> str:
        lark, item_key = self._lark, self._syntax.item_key
        fill = {KEY: literal(item_key)}
        return lark.either(
            [
                f"{lark.markup(opener if item_key else opener.partition(':')[2], fill)} {value}"
                for opener, value in self._values(schema, fill)
            ]
        )

    def _json(self, schema: Json) -> str:
        return self._lark.json(standalone(schema, self._root), strict=self._strict)


def _is_a_slip(form: ValueForm, syntax: KeyedArguments) -> bool:
    """A reader takes these, but a grammar need not offer them."""
    return form.is_escaped and (bool(syntax.inner_quote) or form.closer in ('"""', "'''"))


def _merged(parts: list[Json]) -> Json | None:
    """None if two of them use one keyword differently."""
    whole: Json = {}
    for key, value in (pair for part in parts for pair in part.items()):
        if key not in _NOTES and whole.setdefault(key, value) != value:
            return None
    return whole


def closed(schema: Json) -> Json:
    """An object, with no made-up keys unless the schema asks for them."""
    schema = {"type": "object"} | (schema or {"properties": {}})
    named, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(named, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in named for name in required)
        and not schema.keys() & {"patternProperties", "minProperties", *_COMBINING}
    ):
        return {"additionalProperties": False} | schema
    return schema
