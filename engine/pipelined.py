"""An engine that keeps several steps in flight, so that every stage of a pipeline has one.

A sequence that has been scored waits for its token, so it is simply absent from the steps that are
scheduled meanwhile. The chunks of a prompt need no result, so they follow each other closely.
"""

from collections import deque

from shoal.engine.adapters.residency import Residency
from shoal.engine.decoding.drafting.governor import Governor
from shoal.engine.engine import Engine
from shoal.engine.runner import StagedRunner
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.step import ScheduledStep


class PipelinedEngine(Engine):
    _runner: StagedRunner

    def __init__(
        self,
        runner: StagedRunner,
        scheduler: Scheduler,
        governor: Governor | None = None,
        adapters: Residency | None = None,
    ) -> None:
        super().__init__(runner, scheduler, governor, adapters=adapters)
        self._in_flight: deque[tuple[int, ScheduledStep]] = deque()

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._in_flight)

    @property
    def _is_ahead(self) -> bool:
        return bool(self._in_flight)

    def _steps_in_flight(self, step: ScheduledStep, was_ahead: bool) -> int:
        return len(self._in_flight)

    def _compute(self, step: ScheduledStep) -> None:
        scheduler, in_flight = self.scheduler, self._in_flight
        if step.chunks:
            in_flight.append((self._runner.launch(self._plan(step)), step))
            scheduler.advance(step)
        may_launch = step.chunks and len(in_flight) < scheduler.pacing.depth and scheduler.has_work
        if in_flight and not may_launch:
            number, oldest = in_flight.popleft()
            self._deliver(oldest, self._runner.finish(number))
        self._serve_draws(may_plan_ahead=False)
