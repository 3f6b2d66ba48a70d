"""What is simulated: the counts, sizes and settings of a cluster."""

from dataclasses import dataclass, field

from shoal.cluster.routing.autoscaling import AutoscalingSettings
from shoal.cluster.simulator.cost import CostModel
from shoal.engine.plan import Capacity
from shoal.engine.scheduling.smoothing import TargetGap


@dataclass(frozen=True)
class Setup:
    min_replicas: int
    max_replicas: int
    num_blocks: int  # per replica
    block_size: int
    max_batch_tokens: int
    max_running: int = 256
    max_queued: int = 1024  # in the whole cluster
    max_model_len: int | None = None
    scheduler: str = "fifo"
    target_gap_s: TargetGap = "auto"
    device: str = "cuda"
    admission_margin: float = 0.01
    prefix_caching: bool = True
    host_blocks: int = 0  # per replica, as the disk's are
    disk_blocks: int = 0
    fetches: bool = True
    rebalances: bool = True
    min_prefill_replicas: int = 0
    max_prefill_replicas: int = 0
    prefill_threshold: int = 512
    weights: dict[str, float] = field(default_factory=dict)  # of tenants
    autoscaling: AutoscalingSettings = field(default_factory=AutoscalingSettings)
    cost: CostModel = field(default_factory=CostModel)

    @property
    def capacity(self) -> Capacity:
        pool_tokens = self.num_blocks * self.block_size
        max_model_len = min(self.max_model_len or pool_tokens, pool_tokens)
        budget = self.max_batch_tokens
        return Capacity(self.num_blocks, self.block_size, max_model_len, budget, budget)
