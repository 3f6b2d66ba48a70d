"""Tells a replica whether those before it died while they were loading its model."""

from dataclasses import dataclass

from shoal.cluster.on_ray import ray_internals


@dataclass(frozen=True)
class LoadAttempts:
    """Each leaves a mark at Ray's head while it loads. The calls block."""

    deployment_id: str
    actor_name: str

    def begin(self) -> None:
        ray_internals.share_if_first(self._key(self.actor_name), "loading")

    def end(self, *, has_loaded: bool) -> None:
        for name in (self.actor_name, *(self._dead() if has_loaded else ())):
            ray_internals.stop_sharing(self._key(name))

    def count_crashes(self) -> int:
        """Since a replica last loaded it."""
        return len(self._dead())

    def _dead(self) -> list[str]:
        names = [
            key.removeprefix(self._key("")) for key in ray_internals.shared_keys(self._key(""))
        ]
        return [name for name in names if not _is_alive(name)]

    def _key(self, name: str) -> str:
        return f"{self.deployment_id}/loading/{name}"


def _is_alive(actor_name: str) -> bool:
    try:
        ray_internals.serve_actor(actor_name)
    except ValueError:
        return False
    return True
