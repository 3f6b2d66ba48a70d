"""Simulated requests that change replicas: off an overloaded one, and off one that drains."""

from collections.abc import Sequence

from shoal.cluster.routing.messages import Movable, MoveOffer
from shoal.cluster.routing.rebalancing import (
    LEAST_TOKENS_LEFT,
    MOST_OFFERED,
    MOVED_AGAIN_AFTER_S,
    spare_blocks,
)
from shoal.cluster.routing.router import Router
from shoal.cluster.simulator.replica import Flight, SimulatedReplica


class SimulatedMoves:
    """A stream pauses for all of its copy, where a real one runs on during most of it."""

    def __init__(self, router: Router, max_running: int) -> None:
        self.count = 0
        self._router, self._max_running = router, max_running

    def rebalance(self, ready: Sequence[SimulatedReplica], now_s: float) -> None:
        by_name, flights = {replica.name: replica for replica in ready}, {}
        unsettled = [replica.name for replica in ready if replica.is_receiving]
        offer = MoveOffer({name: [] for name in by_name}, unsettled)
        for replica in ready:
            movables = offer.movables[replica.name]
            for flight, generated in replica.progress().items():
                request, name = flight.request, str(flight.number)
                is_ending = generated and request.output_tokens - generated < LEAST_TOKENS_LEFT
                has_just_moved = now_s - flight.moved_s < MOVED_AGAIN_AFTER_S
                if len(movables) < MOST_OFFERED and not (is_ending or has_just_moved):
                    flights[name] = flight
                    movables.append(Movable(name, request.prompt_tokens + generated, generated > 0))
        for move in self._router.rebalance(offer):
            source, target = by_name[move.source_id], by_name[move.target_id]
            self._move(flights[move.id], source, target, now_s, move.takes_kv)

    def empty(
        self, leaving: SimulatedReplica, heirs: Sequence[SimulatedReplica], now_s: float
    ) -> None:
        """What no other replica has room for runs on."""
        for flight, generated in leaving.progress().items():
            needed = leaving.scheduler.capacity.blocks_for(flight.request.prompt_tokens + generated)
            able = [each for each in heirs if each.num_requests < self._max_running]
            rooms = {each: spare_blocks(each.stats()) for each in able}
            if rooms and rooms[heir := max(rooms, key=rooms.__getitem__)] >= needed:
                self._move(flight, leaving, heir, now_s, True)

    def _move(
        self,
        flight: Flight,
        source: SimulatedReplica,
        target: SimulatedReplica,
        now_s: float,
        takes_kv: bool,
    ) -> None:
        self.count += 1
        flight.moved_s = now_s
        source.give_up(flight)
        target.submit(flight, source if takes_kv else None, now_s)
