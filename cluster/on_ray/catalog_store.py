"""Keeps a model's catalog on Ray's head, where it outlasts every gateway and replica."""

import msgspec

from shoal.cluster.catalog import Catalog
from shoal.cluster.on_ray import ray_internals

_KEPT_VERSIONS = 64  # a version that was removed could be written again, by a gateway that lags


class HeadCatalogStore:
    """Each version has a key of its own, since the head can only write a key that is new."""

    def __init__(self, deployment_id: str) -> None:
        self.key = deployment_id
        self._prefix = f"{deployment_id}/catalog/"
        self._last: Catalog | None = None

    def read(self) -> Catalog | None:
        versions = [
            key.removeprefix(self._prefix) for key in ray_internals.shared_keys(self._prefix)
        ]
        latest = max(map(int, versions), default=0)
        is_news = latest > (self._last.version if self._last else 0)
        if is_news and (text := ray_internals.shared_value(f"{self._prefix}{latest}")):
            self._last = msgspec.json.decode(text, type=Catalog)
        return self._last

    def write(self, catalog: Catalog) -> bool:
        key, text = f"{self._prefix}{catalog.version}", msgspec.json.encode(catalog).decode()
        if is_first := ray_internals.share_if_first(key, text):
            ray_internals.stop_sharing(f"{self._prefix}{catalog.version - _KEPT_VERSIONS}")
        return is_first
