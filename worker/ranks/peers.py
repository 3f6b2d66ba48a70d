"""Makes a group of ranks, on the transport that suits where they are, and joins one."""

from collections.abc import Sequence

import torch

from shoal.worker.collectives.distributed import DistributedCollective
from shoal.worker.collectives.shared_memory import SharedMemoryCollective
from shoal.worker.ranks.spec import Placement, RankSpec, Transport

Peers = SharedMemoryCollective | DistributedCollective


def create_peers(
    spec: RankSpec, members: Sequence[Placement], device: torch.device, timeout_s: float
) -> tuple[Transport, Peers]:
    together = device.type == "cpu" and len({member.node for member in members}) == 1
    if together and SharedMemoryCollective.available():
        return "shared-memory", SharedMemoryCollective.create(len(members), timeout_s)
    exact = spec.settings.deterministic
    return "distributed", DistributedCollective.create(
        len(members), timeout_s, host=spec.host, device=device, deterministic=exact
    )


def join_peers(
    spec: RankSpec, transport: str, address: str, size: int, device: torch.device, timeout_s: float
) -> Peers:
    arguments = (address, spec.rank % size, size, timeout_s)
    if transport == "shared-memory":
        return SharedMemoryCollective.join(*arguments)
    return DistributedCollective.join(
        *arguments, device=device, deterministic=spec.settings.deterministic
    )
