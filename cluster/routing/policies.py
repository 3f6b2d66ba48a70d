"""The ways to choose a replica. Among equals, each picks the one that has waited longest."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Literal, Protocol

from shoal.cluster.routing.ledger import ReplicaLoad


class Policy(Protocol):
    def choose(self, replicas: Sequence[ReplicaLoad], cached: Mapping[str, int]) -> ReplicaLoad:
        """Pick one of `replicas`. `cached` says how many of the prompt's blocks each one has."""


class RoundRobin:
    def choose(self, replicas: Sequence[ReplicaLoad], cached: Mapping[str, int]) -> ReplicaLoad:
        return min(replicas, key=attrgetter("last_turn"))


class LeastRequests:
    def choose(self, replicas: Sequence[ReplicaLoad], cached: Mapping[str, int]) -> ReplicaLoad:
        return min(replicas, key=attrgetter("requests", "last_turn"))


class FreeBlocks:
    def choose(self, replicas: Sequence[ReplicaLoad], cached: Mapping[str, int]) -> ReplicaLoad:
        return min(replicas, key=lambda r: (-r.free_blocks, r.requests, r.last_turn))


class CacheAware:
    def choose(self, replicas: Sequence[ReplicaLoad], cached: Mapping[str, int]) -> ReplicaLoad:
        limit = min(r.requests for r in replicas) * 1.5 + 4
        return min(
            (r for r in replicas if r.requests <= limit),
            key=lambda r: (-r.free_blocks - 8 * cached.get(r.id, 0), r.requests, r.last_turn),
        )


PolicyName = Literal["cache-aware", "free-blocks", "least-requests", "round-robin"]

DEFAULT_POLICY: PolicyName = "cache-aware"

POLICIES: dict[PolicyName, type[Policy]] = {
    "cache-aware": CacheAware,
    "free-blocks": FreeBlocks,
    "least-requests": LeastRequests,
    "round-robin": RoundRobin,
}
