"""Takes one entry of `models`, for a command that works on one model."""

from shoal.cluster.config.layer import Layer
from shoal.cluster.config.model import Config
from shoal.cluster.config.sources import validate_settings
from shoal.engine.errors import SetupError
from shoal.engine.mappings import merged_deeply


def choose_entry(merged: Layer, kind: type[Config] = Config) -> None:
    """Make `merged` the settings of the entry that its `model` names. Flags beat the entry."""
    if not merged.values.get("models"):
        return
    name = merged.values.pop("model", None)
    entries = validate_settings(kind, merged, note=lambda _: None).models
    named = [entry for entry in entries if name in entry.names]
    matches = named or [entry for entry in entries if name in (entry.model, None)]
    if len(matches) != 1:
        names = ", ".join(entry.names[0] for entry in entries)
        raise SetupError(f"this command takes one of the config's models; give --model: {names}")
    del merged.values["models"]
    level = merged.precedence["models"]
    for key, value in matches[0].model_dump(exclude_unset=True).items():
        if key == "model" or merged.precedence.get(key, level) <= level:
            merged.values = merged_deeply(merged.values, {key: value})
            merged.precedence[key], merged.origins[(key,)] = level + 1, merged.origins[("models",)]
