"""What an operator can change while a model is served: its weights and its adapters.

One record says what is wanted. Gateways bring the replicas into line with it, and a replica that
starts later reads it, so nothing depends on who was there when a change was made.
"""

from typing import Protocol

import msgspec

from shoal.engine.inputs import Adapter


class Edition(msgspec.Struct, frozen=True):
    """One set of a model's weights."""

    source: str | None  # a folder or HUB_NAME@COMMIT; None for those that the config names
    digest: str


class Catalog(msgspec.Struct, frozen=True):
    weights: Edition
    adapters: dict[str, Adapter]
    incoming: Edition | None = None  # while replicas take it, one at a time
    refusal: str | None = None  # why the last `incoming` was given up
    version: int = 1

    @property
    def wanted(self) -> Edition:
        return self.incoming or self.weights


class CatalogStore(Protocol):
    """Its calls block. The first replica that loads writes version 1."""

    @property
    def key(self) -> str:
        """Tells one deployment from the one that replaces it."""

    def read(self) -> Catalog | None: ...

    def write(self, catalog: Catalog) -> bool:
        """False if somebody else has written that version first."""
