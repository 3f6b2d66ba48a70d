"""One file for each `model_type` on the fused path. Its `describe` maps a config onto sublayers."""

import pkgutil
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from transformers import PreTrainedConfig

from shoal.worker.models.sublayers.interface import Architecture, NotCovered

FAMILIES = frozenset(module.name for module in pkgutil.iter_modules(__path__))


def family_of(config: PreTrainedConfig) -> ModuleType:
    return import_module(f".{config.model_type}", __name__)


def architecture_of(config: PreTrainedConfig) -> Architecture | None:
    """None for a family that has no file, and for a variant that its file does not cover."""
    if config.model_type in FAMILIES:
        with suppress(NotCovered):
            found: Architecture = family_of(config).describe(config)
            return found
    return None
