"""Processors and criteria that the operator registered. A request reaches them by name only."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from typing import Any

from shoal.engine.errors import InvalidRequest, SetupError, ShoalError
from shoal.engine.options.model import PluginCall
from shoal.engine.sampling.sampler import DEVICE_FAULTS
from shoal.engine.settings import registered


class Registry:
    def __init__(self, key: str, configured: Mapping[str, str]) -> None:
        self._key = key
        self._factories: dict[str, Callable[..., Any]] = {}
        for name, target in registered(key, configured).items():
            try:
                self._factories[name] = factory = EntryPoint(name, target, key).load()
                if not callable(factory):
                    raise TypeError("it is not callable; write it as module:factory")
            except Exception as error:
                raise SetupError(f"{key}.{name}: cannot load {target!r}: {error}") from error

    def build(self, call: PluginCall) -> Callable[..., Any]:
        label = f"{self._key} {call.name[:64]!r}"
        if call.name not in self._factories:
            known = ", ".join(sorted(self._factories)) or "none"
            raise InvalidRequest(f"{label} is not registered; this server has: {known}")
        try:
            return _Guarded(label, self._factories[call.name](**call.model_dump()["args"]))
        except (Exception, SystemExit) as error:
            raise InvalidRequest(f"{label} refused its arguments: {error!r:.300}") from error


@dataclass(frozen=True, slots=True)
class _Guarded:
    label: str
    plugin: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        try:
            return self.plugin(*args)
        except DEVICE_FAULTS:
            raise
        except (Exception, SystemExit) as error:
            raise ShoalError(f"{self.label} raised {error!r:.300}") from error
