"""What a model in process has in place of a catalog: its config's adapters, and no changes."""

from collections.abc import Mapping
from dataclasses import dataclass

from shoal.cluster.catalog import Edition
from shoal.engine.errors import InvalidRequest
from shoal.engine.inputs import Adapter

_REFUSAL = "a batch in process cannot change its adapters or its weights"


@dataclass(frozen=True, slots=True)
class NoChanges:
    adapters: Mapping[str, Adapter]

    async def load_adapter(self, name: str, source: str) -> Adapter:
        raise InvalidRequest(_REFUSAL)

    async def unload_adapter(self, name: str) -> None:
        raise InvalidRequest(_REFUSAL)

    async def update_weights(self, source: str) -> Edition:
        raise InvalidRequest(_REFUSAL)
