"""Holds every process of one deployment to the model files that the first of them loaded.

A folder can change under a server, and a replica that starts later would read the new files.
The pins are kept by Ray's head, so they outlast every replica, gateway and router.
The weights can be changed on purpose, so the catalog holds their digest.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from shoal.cluster.on_ray import ray_internals
from shoal.worker.loading.fingerprint import FilesChanged

TEXT = "the config or tokenizer files"
OVERRIDES = "the chat_template or generation_defaults files"


@dataclass(frozen=True)
class Pins:
    """Its calls block. `digests` are by the name of what they cover, as a message would put it."""

    deployment_id: str
    model: str

    def check(self, digests: Mapping[str, str]) -> None:
        for part, digest in digests.items():
            if ray_internals.shared_value(self._key(part)) not in (None, digest):
                raise FilesChanged(
                    f"{part} of {self.model!r} differ from those that this server started with; "
                    "put the old files back, or restart the server to serve the new ones"
                )

    def claim(self, digests: Mapping[str, str]) -> None:
        """Call once the files have loaded, so that broken ones can still be replaced."""
        for part, digest in digests.items():
            ray_internals.share_if_first(self._key(part), digest)
        self.check(digests)

    def _key(self, part: str) -> str:
        return f"{self.deployment_id}/{part}"
