"""The simulated replicas of one kind, which start, drain and stop as their demand asks."""

from shoal.cluster.routing.autoscaling import Demand
from shoal.cluster.simulator.replica import SimulatedReplica
from shoal.cluster.simulator.scaler import Scaler
from shoal.cluster.simulator.setup import Setup
from shoal.cluster.simulator.tiers import SimulatedTiers
from shoal.engine.scheduling.policies import POLICIES
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.smoothing import Smoothing
from shoal.engine.scheduling.step_costs import KnownCosts


class SimulatedFleet:
    def __init__(self, kind: str, least: int, most: int, setup: Setup) -> None:
        self.every: dict[str, SimulatedReplica] = {}  # stopped ones too
        self.draining: list[SimulatedReplica] = []
        self._kind, self._least, self._setup = kind, least, setup
        self._scaler = Scaler(least, most, setup.autoscaling)
        self._wanted = [self._start(0.0) for _ in range(least)]

    @property
    def alive(self) -> list[SimulatedReplica]:
        return self._wanted + self.draining

    def ready(self, now_s: float) -> list[SimulatedReplica]:
        return [replica for replica in self._wanted if replica.ready_s <= now_s]

    def is_at_minimum(self, now_s: float) -> bool:
        return len(self.ready(now_s)) == self._scaler.target == self._least

    def demands(self, now_s: float) -> dict[str, Demand]:
        return {replica.name: Demand.of(replica.stats()) for replica in self.ready(now_s)}

    def scale(self, now_s: float, demands: dict[str, Demand], open_requests: int) -> list[str]:
        """Returns the replicas that have begun to drain."""
        target = self._scaler.tick(now_s, demands, open_requests)
        while len(self._wanted) < target:
            self._wanted.append(self._start(now_s + self._setup.cost.startup_s))
        # Ray Serve stops the newest, whatever their load.
        self._wanted, leaving = self._wanted[:target], self._wanted[target:]
        self.draining = [each for each in self.draining + leaving if each.num_requests]
        return [replica.name for replica in leaving]

    def _start(self, ready_s: float) -> SimulatedReplica:
        setup, name = self._setup, f"{self._kind}-{len(self.every)}"
        scheduler = Scheduler(
            setup.capacity,
            POLICIES[setup.scheduler](),
            max_running=setup.max_running,
            admission_margin=setup.admission_margin,
            prefix_caching=setup.prefix_caching,
        )
        scheduler.smoothing = Smoothing(setup.target_gap_s, KnownCosts(setup.cost), setup.device)
        tiers = SimulatedTiers(scheduler, setup.host_blocks, setup.disk_blocks, setup.cost)
        self.every[name] = SimulatedReplica(name, scheduler, tiers, setup.cost, ready_s)
        return self.every[name]
