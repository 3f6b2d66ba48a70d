"""What it costs a replica to get a prefix from a disk or from a peer, against computing it.

Costs are shares of the time that computing would take, so 1 or more means that it is no use.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.engine.messages import EngineStats

DISK_COST = 0.25
# A fetch visits both engines between their steps, which a few blocks do not repay.
LEAST_FETCHED_TOKENS = 128

ASSUMED_COST = 0.25
_ASSUMED_S = 1.0  # the assumption counts as fetches that saved this much computing
_LEAST_TIMED_TOKENS = 512  # the time of a smaller fetch says little of the link
# Old fetches fade, or a replica that once met a slow link would never try again.
_HALF_LIFE_S = 600.0


class FetchCost:
    """One replica's cost of fetching, learnt from the counters in its reports."""

    def __init__(self) -> None:
        self._spent_s = self._saved_s = self._seen_at = 0.0
        self._seen: EngineStats | None = None

    def update(self, stats: EngineStats, now: float) -> float:
        seen, kept = self._seen or stats, math.exp2(min(self._seen_at - now, 0) / _HALF_LIFE_S)
        self._spent_s *= kept
        self._saved_s *= kept
        self._seen_at = now
        # Seconds are counted as a fetch goes on, and tokens when it ends. Warming counts no tokens.
        tokens = stats.fetched_tokens - seen.fetched_tokens
        has_warmed = stats.warmed_bytes != seen.warmed_bytes
        if tokens >= _LEAST_TIMED_TOKENS and stats.prompt_token_s and not has_warmed:
            self._spent_s += stats.fetch_seconds - seen.fetch_seconds
            self._saved_s += tokens * stats.prompt_token_s
        self._seen = stats if tokens or has_warmed else seen
        return (self._spent_s + ASSUMED_COST * _ASSUMED_S) / (self._saved_s + _ASSUMED_S)


class Holdings(NamedTuple):
    """How much of one prompt each replica has, by slot."""

    blocks: NDArray[np.int64]  # leading ones, in any tier
    on_disk: NDArray[np.int64]  # the last so many of those


class Source(NamedTuple):
    slot: int
    blocks: int
    on_disk: int

    def saved_blocks(
        self, own: NDArray[np.int64], costs: NDArray[np.float64], block_size: int
    ) -> NDArray[np.int64]:
        """The prefill that replicas with `own` blocks would save by fetching, net of the wait."""
        gain = self.blocks - own
        saved = gain * (1 - costs) - DISK_COST * np.minimum(gain, self.on_disk)
        is_worth = (gain * block_size >= LEAST_FETCHED_TOKENS) & (saved > 0)
        return np.where(is_worth, np.ceil(saved), 0).astype(np.int64)


def best_source(
    holdings: Holdings, can_send: NDArray[np.bool_], requests: NDArray[np.int64]
) -> Source | None:
    """The replica with the most, where a disk counts for less. Among equals, the least busy."""
    worth = (holdings.blocks - DISK_COST * holdings.on_disk) * can_send
    if not (most := worth.max(initial=0)):
        return None
    best = (worth == most).nonzero()[0]
    slot = int(best[requests[best].argmin()])
    return Source(slot, int(holdings.blocks[slot]), int(holdings.on_disk[slot]))
