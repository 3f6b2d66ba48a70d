"""The ways to choose a replica. Among equals, each picks the one that has waited longest."""

import sys
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shoal.cluster.routing.ledger import Column, Loads

_EXTRA_REQUESTS_FOR_ADAPTER = 4


class PromptBlocks(NamedTuple):
    """What a policy sees of a request."""

    blocks: int  # with any recurrent state
    block_size: int
    cached_blocks: Column  # on each replica
    disk_blocks: Column  # the prefill that takes as long as reading those of them on its disk
    saved_blocks: Column  # the prefill that it would save by fetching more from a peer


class Policy(Protocol):
    def choose(self, loads: Loads, prompt: PromptBlocks) -> int:
        """The chosen replica's place in the columns."""


def lowest(*keys: Column) -> int:
    """The place of the lowest entry of the first key. Later keys break ties."""
    places = (keys[0] == keys[0].min()).nonzero()[0]
    if len(places) > 1 and len(keys) > 1:
        return int(places[lowest(*(key[places] for key in keys[1:]))])
    return int(places[0])


def preferring(holders: NDArray[np.bool_], loads: Loads, blocks: int) -> NDArray[np.bool_]:
    """Those that hold a request's adapter, or all if each of those is full or much the busiest.

    Loading an adapter is brief, so a popular one soon spreads.
    """
    fewest = int(loads.requests.min())
    has_time = loads.requests <= fewest + _EXTRA_REQUESTS_FOR_ADAPTER + fewest // 4
    preferred = holders & has_time & (loads.free_blocks >= blocks)
    return preferred if preferred.any() else np.ones_like(holders)


class RoundRobin:
    def choose(self, loads: Loads, prompt: PromptBlocks) -> int:
        return lowest(loads.last_turn)


class LeastRequests:
    def choose(self, loads: Loads, prompt: PromptBlocks) -> int:
        return lowest(loads.requests, loads.last_turn)


class FreeBlocks:
    def choose(self, loads: Loads, prompt: PromptBlocks) -> int:
        return lowest(-loads.free_blocks, loads.requests, loads.last_turn)


class CacheAware:
    """Free blocks, less the prefill that would go first, plus credit for a cached prefix.

    The credit fades with each request that a replica has beyond the least busy one, and then
    stops. So a hot prefix spills over, and from then on it is cached in more places. A prefix
    that can be fetched earns less than one that is there, since its copy takes room.
    """

    # What one block is worth, in free blocks. A hit outweighs a wait, as it also spares every
    # later request the prefill and keeps a second copy out of the caches.
    PREFILL_WEIGHT = 8
    CACHED_WEIGHT = 32
    FETCHED_WEIGHT = 24

    FADE_TOKENS = 256  # of credit, for each extra request
    MOST_EXTRA_REQUESTS = 8
    MOST_EXTRA_SHARE = 0.25

    def choose(self, loads: Loads, prompt: PromptBlocks) -> int:
        has_room = loads.free_blocks + prompt.cached_blocks >= prompt.blocks
        if not has_room.any():  # it waits for blocks wherever it goes
            return FreeBlocks().choose(loads, prompt)
        fewest = int(loads.requests.min())
        extra = loads.requests - fewest
        fade = self.CACHED_WEIGHT * self.FADE_TOKENS // prompt.block_size
        credit = (
            self.CACHED_WEIGHT * prompt.cached_blocks - self.PREFILL_WEIGHT * prompt.disk_blocks
        )
        credit = np.maximum(credit + self.FETCHED_WEIGHT * prompt.saved_blocks - fade * extra, 0)
        credit[extra > self.MOST_EXTRA_REQUESTS + int(self.MOST_EXTRA_SHARE * fewest)] = 0
        cost = self.PREFILL_WEIGHT * loads.prefill_blocks - loads.free_blocks - credit
        cost[~has_room] = sys.maxsize
        return lowest(cost, loads.requests, loads.last_turn)


PolicyName = Literal["cache-aware", "free-blocks", "least-requests", "round-robin"]

DEFAULT_POLICY: PolicyName = "cache-aware"

POLICIES: dict[PolicyName, type[Policy]] = {
    "cache-aware": CacheAware,
    "free-blocks": FreeBlocks,
    "least-requests": LeastRequests,
    "round-robin": RoundRobin,
}
