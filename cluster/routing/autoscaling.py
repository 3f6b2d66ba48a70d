"""How many replicas the load calls for. Ray Serve applies the bounds and delays to the answer."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from shoal.engine.messages import EngineStats

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext


class AutoscalingSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    target_utilization: float = Field(
        default=0.7,
        gt=0,
        le=1,
        description="The share of KV blocks that requests should hold or wait for.",
    )
    target_queue_delay_s: float = Field(
        default=5.0,
        gt=0,
        description="Add replicas when requests wait this long for their first step.",
    )
    upscale_delay_s: float = Field(
        default=10.0, ge=0, description="How long the need for more replicas must last."
    )
    downscale_delay_s: float = Field(
        default=300.0, ge=0, description="How long replicas must be spare before they stop."
    )

    @property
    def look_back_s(self) -> float:
        """The window over which demand is averaged. It must not outlast the delays."""
        return min(max(min(self.upscale_delay_s, self.downscale_delay_s), 1.0), 10.0)


class Demand(NamedTuple):
    """What is asked of one replica. `_asdict()` is what it records for Ray Serve."""

    utilization: float  # blocks held or waited for, over all blocks; evictable cache is neither
    queue_delay_s: float

    @classmethod
    def of(cls, stats: EngineStats) -> Self:
        blocks = stats.total_blocks - stats.free_blocks + stats.queued_blocks
        if not stats.keeps_kv:  # a queue of many steps fills no memory, so only its delay counts
            blocks = min(blocks, stats.total_blocks // 2)
        return cls(blocks / max(stats.total_blocks, 1), stats.longest_wait_s)


def desired_replicas(
    demands: Sequence[Demand], open_requests: float, settings: AutoscalingSettings
) -> int:
    """The replicas needed, given the demand on each that runs and the requests open anywhere.

    Replicas that are still starting are not in `demands`, and the answer does not depend on them,
    so a slow start cannot make it run away.
    """
    if not demands:
        return 1 if open_requests > 0 else 0
    for_blocks = sum(demand.utilization for demand in demands) / settings.target_utilization
    # A queue tells that compute is short but not by how much, so each replica asks for one more at
    # most. That one takes half of the queue over, and if both still wait, both ask again.
    for_delay = sum(min(d.queue_delay_s / settings.target_queue_delay_s, 2) for d in demands)
    needed = math.ceil(max(for_blocks, for_delay) - 1e-9)
    if needed == 0 and open_requests <= 0:
        return 0
    # Compute may be nearly used up while blocks are plentiful, so give up replicas gradually.
    return max(needed, math.floor(len(demands) * 0.75), 1)


class BlockDemandPolicy:
    """A Ray Serve autoscaling policy. Its `policy_kwargs` are `AutoscalingSettings`' fields."""

    def __init__(self, **settings: float) -> None:
        self._settings = AutoscalingSettings(**settings)

    def __call__(self, context: "AutoscalingContext") -> tuple[int, dict[str, Any]]:
        metrics = context.aggregated_metrics or {}
        series = [metrics.get(name, {}) for name in Demand._fields]
        demands = [
            Demand(*(values[replica] for values in series))
            for replica in context.running_replicas
            if all(replica in values for values in series)
        ]
        if not demands or len(demands) < len(context.running_replicas):
            # Silence is not idleness: until all have reported, the count may only grow.
            wanted = desired_replicas(demands, context.total_num_requests, self._settings)
            return max(wanted, context.target_num_replicas), {}
        return desired_replicas(demands, context.total_num_requests, self._settings), {}
