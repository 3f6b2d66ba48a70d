"""Settings as one source wrote them, before they are translated and checked."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from shoal.cluster.config.vllm.names import SPELLINGS, as_key, bare
from shoal.cluster.config.vllm.rows import nested
from shoal.cluster.config.vllm.values import json_or_text
from shoal.engine.mappings import merged_deeply

KeyPath = tuple[str, ...]

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1", "t", "y"), True),
    **dict.fromkeys(("false", "no", "off", "0", "f", "n"), False),
}


@dataclass
class Layer:
    """`values` are by Shoal's key, or else by vLLM's flag with its dashes."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)  # where each value was written
    faults: list[str] = field(default_factory=list)  # kept, so that one message can list them all
    precedence: dict[str, int] = field(default_factory=dict)  # of each value's source, once merged

    def add(self, written: str, value: Any, origin: str, own_keys: Container[str]) -> None:
        """Takes one of `own_keys` or any spelling of vLLM's, perhaps with a dotted path."""
        name, *path = written.split(".")
        flag, is_negated = SPELLINGS.get(bare(name), (None, False))
        if flag and flag.row.part_of:
            self.add(".".join([flag.row.part_of, *path]), value, origin, own_keys)
            return
        if flag and not flag.takes:
            if (is_on := _TRUTHS.get(str(value).lower())) is None:
                self.faults.append(f"{located(origin, flag.names[0])}: write true or false")
                return
            if is_negated and not is_on:  # `no-trust-remote-code: false` must not grant trust
                return
            value = is_on != is_negated
        elif path and path[-1].endswith("+"):
            value = nested([*path[:-1], path[-1][:-1]], str(value).split(","))
        elif flag and flag.takes_json:
            value = nested(path, json_or_text(value))
        key = as_key(flag.names[0] if flag else name)
        key = flag.names[0] if flag and key not in own_keys else key
        if path and not isinstance(self.values.get(key, {}), dict):
            return  # the earlier value is no mapping, and stays so that it is refused
        self.values = merged_deeply(self.values, {key: value})
        self.origins[(key,)] = origin


def located(origin: str, name: str) -> str:
    """A flag or a variable names its setting, and a line of a file does not."""
    return (
        origin if origin.startswith(("-", "SHOAL_", "VLLM_")) else f"{origin}: {name.lstrip('-')}"
    )
