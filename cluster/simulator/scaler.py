"""What Ray Serve does around an autoscaling policy: averaging, delays and bounds."""

from collections import deque
from collections.abc import Mapping
from statistics import fmean

from shoal.cluster.routing.autoscaling import AutoscalingSettings, Demand, desired_replicas

TICK_S = 1.0


class Scaler:
    def __init__(self, least: int, most: int, settings: AutoscalingSettings) -> None:
        self.target = least
        self._least, self._most = least, most
        self._settings = settings
        self._window = max(round(settings.look_back_s / TICK_S), 1)
        self._samples: dict[str, deque[Demand]] = {}
        self._direction = 0  # in which the policy has wanted to go, without a break
        self._since_s = 0.0

    def tick(self, now_s: float, demands: Mapping[str, Demand], open_requests: int) -> int:
        """The number of replicas to have, given the demand on each that is ready."""
        self._samples = {
            name: self._samples.get(name) or deque(maxlen=self._window) for name in demands
        }
        for name, demand in demands.items():
            self._samples[name].append(demand)
        means = [Demand(*map(fmean, zip(*past, strict=True))) for past in self._samples.values()]
        wanted = desired_replicas(means, open_requests, self._settings)
        if not demands and open_requests:  # waking from zero knows no delay
            self.target = max(self.target, wanted)
        elif self._has_lasted(now_s, (wanted > self.target) - (wanted < self.target)):
            wanted = max(wanted, 1) if self.target > 1 else wanted  # zero is reached from one
            self.target = min(max(wanted, self._least), self._most)
            self._direction = 0
        return self.target

    def _has_lasted(self, now_s: float, direction: int) -> bool:
        if direction != self._direction:
            self._direction, self._since_s = direction, now_s
        settings = self._settings
        delay_s = settings.upscale_delay_s if direction > 0 else settings.downscale_delay_s
        return direction != 0 and now_s - self._since_s >= delay_s
