"""The models that a gateway serves, by each name that a call may give."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.cluster.api.model import ServedModel
from shoal.cluster.backend import Backend
from shoal.engine.errors import NotFound


@dataclass(frozen=True, slots=True)
class Listing:
    name: str  # to answer under
    model: ServedModel
    backend: Backend


class ModelTable:
    def __init__(self, served: Sequence[tuple[ServedModel, Backend]]) -> None:
        self.listings = {
            name: Listing(name, model, backend) for model, backend in served for name in model.names
        }
        self.default = next(iter(self.listings.values()))
        self._backends = [backend for _, backend in served]

    def find(self, requested: str | None) -> Listing:
        if not requested:
            return self.default
        if requested not in self.listings:
            served = ", ".join(map(repr, self.listings))
            raise NotFound(f"model: {requested[:128]!r} is not served here, only {served}")
        return self.listings[requested]

    @property
    def healthy(self) -> bool:
        return any(backend.healthy for backend in self._backends)

    @property
    def queued(self) -> int:
        return sum(backend.queued for backend in self._backends)
