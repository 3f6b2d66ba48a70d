"""The names by which callers in this process choose adapters."""

import os
import threading
from collections.abc import Mapping
from functools import partial

from shoal.engine.errors import InvalidRequest, NotFound, SetupError
from shoal.engine.inputs import Adapter
from shoal.worker.llm.live_weights import LiveWeights
from shoal.worker.loading.access import hub_access
from shoal.worker.startup import RunningEngine

_MOST_LISTED = 8


class NamedAdapters:
    def __init__(self, engine: RunningEngine, weights: LiveWeights) -> None:
        self._engine, self._weights = engine, weights
        self._lock, self._access = threading.Lock(), hub_access()
        self.by_name: Mapping[str, Adapter] = {}  # replaced whole, so that readers need no lock
        self.own: Adapter | None = None  # that `model` holds

    def load_at_start(self, sources: Mapping[str, str], own: str | None) -> None:
        try:
            self.own = self._prepare(own, own) if own else None
            for name, source in sources.items():
                self.load(name, source)
        except InvalidRequest as error:
            raise SetupError(str(error)) from None

    def load(self, name: str, source: str | os.PathLike[str]) -> None:
        if not (isinstance(name, str) and name):
            raise InvalidRequest("an adapter's name is a string that is not empty")
        if not (isinstance(source, str | os.PathLike) and os.fspath(source)):
            raise InvalidRequest("an adapter's source is a folder or HUB_NAME[@REVISION]")
        with self._lock:
            adapter, old = self._prepare(name, os.fspath(source)), self.by_name.get(name)
            self.by_name = {**self.by_name, name: adapter}
            self._retire(old)

    def unload(self, name: str) -> None:
        with self._lock:
            old = self._named(name)
            self.by_name = {key: each for key, each in self.by_name.items() if key != name}
            self._retire(old)

    def choose(self, name: object) -> Adapter | None:
        if not isinstance(name, str | None):
            raise InvalidRequest("adapter: give the name of one that is loaded")
        return self.own if name is None else self._named(name)

    def _named(self, name: str) -> Adapter:
        if adapter := (known := self.by_name).get(name):
            return adapter
        listed = ", ".join(sorted(known)[:_MOST_LISTED]) + ", ..." * (len(known) > _MOST_LISTED)
        raise UnknownAdapter(
            f"the adapter {name!r:.128} is not loaded; there are: {listed or 'none'}"
        )

    def _prepare(self, name: str, source: str) -> Adapter:
        """It becomes resident if there is room, and then does not need its files."""
        with self._weights.awake(), self._access.applied():
            adapter, content = self._engine.adapters.examine(name, source)
            loop = self._engine.loop
            assert loop.adapters is not None
            loop.between_steps(partial(loop.adapters.offer, adapter.digest, content)).result()
        return adapter

    def _retire(self, old: Adapter | None) -> None:
        kept = [each.digest for each in (self.own, *self.by_name.values()) if each]
        if old and old.digest not in kept:
            self._engine.retire_adapter(old.digest)


class UnknownAdapter(NotFound, InvalidRequest):
    """Callers may catch it as either."""
