"""Reads a YAML file of settings, and remembers the line of each for errors."""

import difflib
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel

from shoal.cluster.config.layer import KeyPath, Layer
from shoal.cluster.config.vllm.names import SPELLINGS, find_flag
from shoal.engine.errors import SetupError
from shoal.engine.text.files import NOT_UNICODE, read_data_lines

NO_SECRET = "is set but empty; give it a value, in quotes if that starts with #, or remove it"
_Entry = tuple[str, yaml.Node, yaml.Node]  # a key's name, its node, and its value's

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_OPENS_BLOCK = re.compile(r"[:-]\s+[|>][-+\d]*\s*(#.*)?$")
_ITEM_WITH_KEY = re.compile(r"(-[ \t\xa0]+)([\w-]+:.*)")
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|value|seq|map)")
_CURLY_QUOTES = ("\u2018", "\u201c", "\u201e")
_MAX_NODES = 100_000  # aliases can make a small file huge, or endless


def read_file(path: Path, model: type[BaseModel]) -> Layer:
    return _FileReader(path).read(model)


def is_secret(model: type[BaseModel], key: str) -> bool:
    """An empty one is a mistake that would leave the server open."""
    return key in model.model_fields and not model.model_fields[key].repr


class _FileReader:
    """Walks YAML's node tree, which has line numbers and has not yet guessed at types.

    YAML 1.1's guesses would read `replicas: 1:4` as 64, and `api_key: 0123` as 83.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._layer = Layer()
        self._origins = self._layer.origins
        self._nodes = 0
        self._top_keys: Container[str] = ()

    def read(self, model: type[BaseModel]) -> Layer:
        try:
            if (root := self._compose()) is not None:
                self._top_level(root, model)
            return self._layer
        except RecursionError:
            raise SetupError(f"{self._path}: values are nested too deeply") from None

    def _compose(self) -> yaml.Node | None:
        lines = read_data_lines(self._path)
        text = "\n".join(_tidy(lines)) + "\n"
        try:
            documents = [node for node in yaml.compose_all(text) if not _is_null(node)]
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            # An unclosed quote or a missing colon is noticed only further on.
            if error.context_mark and re.search("quoted|simple key|flow", error.context or ""):
                mark = error.context_mark
            index = min(mark.line if mark else 0, len(lines) - 1)
            problem = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else None
            if "undefined alias" in str(error.problem):  # it would quote what may be a key
                problem = "a value that starts with * needs quotes"
            raise self._fault(index, f"not valid YAML: {problem or error.problem}") from None
        except yaml.reader.ReaderError as error:
            is_byte = unicodedata.category(chr(error.character)) == "Cs"  # that was not decoded
            cause = NOT_UNICODE if is_byte else "not valid YAML: it holds a control character"
            raise self._fault(text.count("\n", 0, error.position), cause) from None
        if len(documents) > 1:
            raise self._fault(documents[1].start_mark.line, "a second YAML document starts here")
        return documents[0] if documents else None

    def _top_level(self, node: yaml.Node, model: type[BaseModel]) -> None:
        """It may hold vLLM's flags beside the fields of `model`."""
        foreign: list[_Entry] = []
        self._top_keys = model.model_fields
        for key, value in self._section(node, model, (), foreign).items():
            self._layer.add(key, value, self._origins[(key,)], model.model_fields)
        for key, key_node, value in foreign:
            if not _is_null(value) and value.value != []:
                read = self._value(value, guess_types=False, as_vllm=True)
                self._layer.add(key, read, self._line_of(key_node), model.model_fields)

    def _section(
        self,
        node: yaml.Node,
        model: type[BaseModel],
        path: KeyPath,
        foreign: list[_Entry] | None = None,
        is_item: bool = False,
    ) -> dict[str, Any]:
        """A mapping whose keys are the fields of `model`. vLLM's flags are put in `foreign`."""
        if not isinstance(node, yaml.MappingNode):
            raise self._fault(node.start_mark.line, "expected lines of the form `key: value`")
        values: dict[str, Any] = {}
        is_nested = bool(path) and not is_item
        for key, key_node, value in self._entries(node, as_fields=True):
            if key not in model.model_fields:
                if foreign is not None and _is_vllms(key):
                    foreign.append((key, key_node, value))
                elif is_item and key in self._top_keys:
                    cause = f"{key} is the whole server's: put it at the top level"
                    self._layer.faults.append(f"{self._line_of(key_node)}: {cause}")
                else:
                    hint = _suggest(key, model, () if foreign is None else SPELLINGS)
                    cause = f"unknown key {key[:64]!r}{hint}"
                    self._layer.faults.append(f"{self._line_of(key_node)}: {cause}")
                continue
            if value.value == "" and is_secret(model, key):  # a `null` is written on purpose
                raise self._fault(key_node.start_mark.line, f"{key} {NO_SECRET}")
            if _is_null(value):
                if is_item and value.value:  # it may undo a default of the top level
                    values[key] = None
                continue
            self._origins[(*path, key)] = self._line_of(key_node)
            inner = _section_model(model, key)
            container = get_origin(model.model_fields[key].annotation)
            if inner and container is list:
                values[key] = self._items(value, inner, (*path, key))
            elif inner and isinstance(value, yaml.MappingNode):
                values[key] = (self._sections if container is dict else self._section)(
                    value, inner, (*path, key)
                )
            else:
                # The model knows a setting's type; only values nested inside one need a guess.
                values[key] = self._value(
                    value,
                    guess_types=is_nested and not is_secret(model, key),
                    as_vllm=not is_nested and _is_vllms(f"{key}."),
                )
        return values

    def _sections(self, node: Any, model: type[BaseModel], path: KeyPath) -> dict[str, Any]:
        """A mapping from the user's own names to sections."""
        sections = {}
        for name, name_node, value in self._entries(node, as_fields=False):
            self._origins[(*path, name)] = self._line_of(name_node)
            sections[name] = self._section(value, model, (*path, name))
        return sections

    def _items(self, node: yaml.Node, model: type[BaseModel], path: KeyPath) -> list[Any]:
        """A list of sections, whose values are read as the top level's are."""
        if not isinstance(node, yaml.SequenceNode):
            raise self._fault(node.start_mark.line, f"{path[-1]} is a list: start each with `- `")
        items = []
        for index, item in enumerate(node.value):
            own = (*path, str(index))
            self._origins[own] = self._line_of(item)
            if _is_null(item):  # a dash that was left behind
                raise self._fault(item.start_mark.line, f"an entry of {path[-1]} is empty")
            if isinstance(item, yaml.ScalarNode):
                items.append(self._value(item, guess_types=False, as_vllm=False))
            else:
                items.append(self._section(item, model, own, is_item=True))
        return items

    def _value(self, node: yaml.Node, *, guess_types: bool, as_vllm: bool) -> Any:
        """vLLM reads YAML 1.1, in which `enable_thinking: no` is false."""
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise self._fault(node.start_mark.line, f"more than {_MAX_NODES} values")
        if not _STANDARD_TAG.fullmatch(node.tag):
            raise self._fault(
                node.start_mark.line, "a YAML tag has no meaning here; quote the value"
            )
        if isinstance(node, yaml.MappingNode):
            entries = self._entries(node, as_fields=False)
            return {
                key: self._value(value, guess_types=True, as_vllm=as_vllm)
                for key, _, value in entries
            }
        if isinstance(node, yaml.SequenceNode):
            return [
                self._value(item, guess_types=guess_types, as_vllm=as_vllm) for item in node.value
            ]
        if getattr(node, "style", None) is not None:
            return node.value
        if node.value.startswith(_CURLY_QUOTES):
            raise self._fault(node.start_mark.line, 'write plain " quotes in place of curly quotes')
        if not guess_types:
            return node.value
        if as_vllm and node.tag.endswith((":bool", ":int")):
            return yaml.safe_load(node.value)
        return None if _is_null(node) else _plain_scalar(node.value)

    def _entries(self, node: yaml.MappingNode, *, as_fields: bool) -> Iterable[_Entry]:
        own: dict[str, _Entry] = {}
        inherited: dict[str, _Entry] = {}
        for key_node, value in node.value:
            line = key_node.start_mark.line
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._fault(line, "a key must be a plain name")
            if key_node.value == "<<" and isinstance(value, yaml.MappingNode):
                inherited |= {item[0]: item for item in self._entries(value, as_fields=as_fields)}
                continue
            key = _field_name(key_node.value) if as_fields else key_node.value
            if key in own:
                first = own[key][1].start_mark.line + 1
                raise self._fault(line, f"{key[:64]!r} is already set on line {first}")
            own[key] = (key, key_node, value)
        return (inherited | own).values()

    def _line_of(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def _fault(self, line_index: int, cause: str) -> SetupError:
        return SetupError(f"{self._path}, line {line_index + 1}: {cause}")


def _tidy(lines: Iterable[str]) -> Iterator[str]:
    """Undo the tabs and no-break spaces that editors and web pages leave, outside text blocks."""
    block_indent = None
    for line in lines:
        indent = len(line) - len(line.lstrip(" \xa0"))
        if block_indent is not None and (indent > block_indent or not line.strip()):
            yield line
            continue
        item = _ITEM_WITH_KEY.match(line[indent:].rstrip())
        block_indent = indent + len(item[1] if item else "") if _OPENS_BLOCK.search(line) else None
        if line.lstrip().startswith("#"):
            line = line.encode(errors="replace").decode()  # a comment may be in any encoding
        entry = line[indent:].rstrip()
        if item := _ITEM_WITH_KEY.match(entry):  # the keys below it line up with this one
            yield " " * indent + item[1].replace("\xa0", " ").expandtabs(2) + _one_space(item[2])
        else:
            yield " " * indent + _one_space(entry)


def _one_space(entry: str) -> str:
    return re.sub(r"^([\w-]+:|-)[ \t\xa0]+", r"\1 ", entry)


def _field_name(key: str) -> str:
    """What follows a dot names a key inside the value, and stays as it is."""
    name, dot, path = key.strip().removeprefix("--").partition(".")
    return re.sub(r"[- ]+", "_", name).lower() + dot + path


def _is_vllms(key: str) -> bool:
    name, dot, _ = key.partition(".")
    flag = find_flag(name)
    return flag is not None and (not dot or flag.takes_json)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _plain_scalar(text: str) -> bool | int | float | str:
    """An unquoted value, by YAML 1.2's rules."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lower() in (".inf", "-.inf"):
        return float(text.replace(".", ""))
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return text


def _section_model(model: type[BaseModel], key: str) -> type[BaseModel] | None:
    annotation = model.model_fields[key].annotation
    for kind in (annotation, *get_args(annotation)):
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind
    return None


def _suggest(key: str, model: type[BaseModel], flags: Iterable[str]) -> str:
    """The nearest key, which may belong in a section."""
    spellings = {name.replace("-", "_"): repr(name) for name in (*flags, *model.model_fields)}
    for section in model.model_fields:
        if inner := _section_model(model, section):
            for name in inner.model_fields:
                spellings.setdefault(name, f"{name!r} under {section!r}")
    close = difflib.get_close_matches(key[:64], spellings, n=1)
    return f"; did you mean {spellings[close[0]]}?" if close else ""
