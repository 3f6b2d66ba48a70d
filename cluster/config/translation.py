"""Turns merged settings, some in vLLM's spellings, into Shoal's keys alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shoal.cluster.config.layer import Layer, located
from shoal.cluster.config.vllm.names import as_key, find_flag
from shoal.cluster.config.vllm.rows import Effect
from shoal.engine.mappings import merged_deeply

_BENEATH_ALL = -1


@dataclass
class Translation:
    layer: Layer
    variables: dict[str, str] = field(default_factory=dict)
    noted: dict[str, list[str]] = field(default_factory=dict)  # the flags that got each note

    @property
    def notes(self) -> Iterator[str]:
        return (f"{', '.join(flags)}: {note}" for note, flags in self.noted.items())


def translate(merged: Layer) -> Translation:
    result = Translation(Layer(origins=dict(merged.origins), faults=list(merged.faults)))
    effects = []
    for name, value in merged.values.items():
        flag, precedence = find_flag(name), merged.precedence.get(name, 0)
        if flag is None or not (name.startswith("-") or name == as_key(flag.names[0])):
            effects.append((precedence, name, Effect({name: value})))
            continue
        try:
            effect = flag.row.effect(value, merged.values)
        except ValueError as error:
            result.layer.faults.append(f"{located(merged.origins[(name,)], name)}: {error}")
            continue
        effects.append((_BENEATH_ALL if flag.row.is_fallback else precedence, name, effect))
    for precedence, name, effect in sorted(effects, key=lambda entry: entry[0]):
        result.variables |= effect.variables
        if effect.note:
            result.noted.setdefault(effect.note, []).append(name)
        for key, value in effect.settings.items():
            _put(result.layer, key, value, merged.origins.get((name,), name), precedence)
    return result


def _put(layer: Layer, key: str, value: Any, origin: str, precedence: int) -> None:
    """Two spellings of a key may meet. Neither is dropped, unless its source is the weaker."""
    earlier = layer.values.get(key, value)
    if isinstance(earlier, dict) and isinstance(value, dict):
        value = merged_deeply(earlier, value)
    elif str(earlier) != str(value) and (
        layer.precedence[key] == precedence or dict in (type(earlier), type(value))
    ):
        layer.faults.append(f"{origin}: {key} is already set by {layer.origins[(key,)]}")
    layer.values[key], layer.origins[(key,)], layer.precedence[key] = value, origin, precedence
