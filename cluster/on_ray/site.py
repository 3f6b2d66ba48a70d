"""What a deployment must know of how it was deployed. Users set none of it."""

import os
import secrets
from contextlib import suppress
from dataclasses import dataclass, field

import ray

from shoal.cluster.on_ray import ray_internals
from shoal.cluster.status import Role
from shoal.cluster.transport.connections import Endpoint


@dataclass(frozen=True)
class Site:
    direct: bool  # gateways listen themselves, and Serve's proxies are not used
    deployment_id: str = field(default_factory=lambda: secrets.token_hex(8))
    unused_gpu_note: str | None = None  # for a replica whose node has one
    share_ports: bool = True  # with other gateways on the host, old ones included
    role: Role = "decode"  # of a replica
    # Under `shoal serve`:
    console: Endpoint | None = None
    node_id: str | None = None  # where the gateways listen
    working_folder: str | None = None

    def handover_s(self, wanted_s: float) -> float:
        """How much longer than a drain a replica may take to stop, to wait for its replacement.

        Serve empties a draining node earlier by as much, so only `shoal serve` asks for any.
        """
        return 0.0 if self.console is None else wanted_s

    def settle_in(self) -> None:
        """Call first in a deployment's constructor."""
        ray_internals.bind_replica_to_node_address(ray.util.get_node_ip_address())
        if self.working_folder is not None:
            with suppress(OSError):  # relative paths mean nothing on another machine
                os.chdir(self.working_folder)
