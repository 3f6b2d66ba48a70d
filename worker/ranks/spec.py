"""Where each rank runs, and what it is told when it starts."""

from typing import Literal

from pydantic import BaseModel

from shoal.engine.settings import EngineSettings

LOOPBACK = "127.0.0.1"
Transport = Literal["shared-memory", "distributed"]


class Placement(BaseModel, frozen=True):
    """Where one rank runs."""

    node: str = "local"  # equal for ranks that share memory and cores
    address: str = LOOPBACK  # how other nodes reach this one
    gpu: int = 0  # the CUDA index, as that rank's process sees it


class RankSpec(BaseModel, frozen=True):
    """All that a rank needs to load its slice and to find the others."""

    settings: EngineSettings  # with `device` and `dtype` decided
    rank: int
    placements: tuple[Placement, ...]  # of every rank
    replicas_on_host: int = 1
    transport: Transport = "shared-memory"
    rendezvous: str = ""  # the transport's own name for the group
    folder: str | None = None  # the leader's copy of the model; other nodes fetch their own
    origin: str | None = None  # the folder that it was started from
    new_weights: str | None = None  # the folder or Hub name of those that it has been given since
    commit: str | None = None  # the leader's version of it on the Hub
    weights_digest: str | None = None  # of the leader's copy
    head_digest: str | None = None  # of its copy of the `draft_head`

    @property
    def placement(self) -> Placement:
        return self.placements[self.rank]

    @property
    def ranks_on_node(self) -> int:
        return sum(other.node == self.placement.node for other in self.placements)

    @property
    def stage(self) -> int:
        return self.rank // self.settings.tensor_parallel

    @property
    def by_stage(self) -> list[tuple[Placement, ...]]:
        size, places = self.settings.tensor_parallel, self.placements
        return [places[first : first + size] for first in range(0, len(places), size)]

    @property
    def host(self) -> str:
        """Where it listens for the other ranks."""
        return LOOPBACK if self.ranks_on_node == len(self.placements) else self.placement.address
