"""Which requests should leave an overloaded replica, as when a new one has come up.

Gateways offer requests and the one router decides, so two gateways never both correct the same
imbalance. Nothing comes back: an imbalance must last before anything moves, a move closes at most
half of it, and both replicas are then left alone until their reports show the result.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from shoal.cluster.routing.messages import Movable, Move, MoveOffer
from shoal.engine.messages import EngineStats

# What a gateway keeps to
OFFER_INTERVAL_S = 0.5
MOST_OFFERED = 16  # of each replica's requests
MOVED_AGAIN_AFTER_S = 10.0
LEAST_TOKENS_LEFT = 32  # a stream with fewer ends about as soon as it could arrive

_LASTING_S = 2.0
_SETTLING_S = 1.0
_LONG_WAIT_S = 1.0
_MOST_STREAMS = 8  # that leave a replica at once; they take their KV along
_FORGET_AFTER_S = 5.0


@dataclass(slots=True)
class _Overload:
    since: float
    seen_at: float
    is_shedding: bool = False


class Rebalancer:
    def __init__(self, block_size: int) -> None:
        self.num_moves = 0
        self._block_size = block_size
        self._overloads: dict[str, _Overload] = {}
        self._settled_at: dict[str, float] = {}

    def decide(
        self, offer: MoveOffer, loads: Mapping[str, EngineStats], slow: Collection[str], now: float
    ) -> list[Move]:
        """`loads` has those of the offer's replicas that report and accept requests.

        The `slow` ones compute faster than they fetch, so they compute a request that has not
        begun. A stream takes its KV all the same, as it runs on while that is copied.
        """
        self._forget_old(now)
        self._settled_at |= dict.fromkeys(offer.unsettled, now + _SETTLING_S)
        calm = {name: stats for name, stats in loads.items() if name not in self._settled_at}
        targets = sorted(
            (name for name in calm if _can_take(calm[name])), key=lambda n: _load(calm[n])
        )
        moves: list[Move] = []
        for name in sorted(calm, key=lambda name: _load(calm[name]), reverse=True):
            target = next((each for each in targets if each != name), None)
            if name in self._settled_at or target is None:
                continue
            if chosen := self._shed(name, calm[name], calm[target], offer.movables[name], now):
                moves += [
                    Move(m.id, name, target, m.has_output or target not in slow) for m in chosen
                ]
                self._settled_at |= dict.fromkeys((name, target), now + _SETTLING_S)
                targets = [each for each in targets if each not in (name, target)]
        self.num_moves += len(moves)
        return moves

    def _shed(
        self,
        name: str,
        source: EngineStats,
        target: EngineStats,
        movables: Sequence[Movable],
        now: float,
    ) -> list[Movable]:
        overload = self._overloads.pop(name, None) or _Overload(now, now)
        queued = _surplus_queue(source, target)
        streams = _surplus_streams(source, target, overload.is_shedding)
        if not (queued or streams):
            return []
        self._overloads[name], overload.seen_at = overload, now
        if now - overload.since < _LASTING_S:
            return []
        overload.is_shedding = True
        # The newest are those that wait, and in a full pool also those that were preempted.
        is_full = spare_blocks(source) < 0
        stuck = [each for each in movables if not each.has_output or is_full][:queued]
        if stuck:
            return self._fitting(stuck, queued, spare_blocks(target), target.state_blocks)
        running = [each for each in movables if each.has_output]
        return self._fitting(running, streams, spare_blocks(target) // 2, target.state_blocks)

    def _fitting(
        self, movables: Sequence[Movable], most: int, room: int, state_blocks: int
    ) -> list[Movable]:
        chosen: list[Movable] = []
        for movable in movables:
            blocks = movable.tokens // self._block_size + 1 + state_blocks
            if len(chosen) < most and blocks <= room:
                chosen.append(movable)
                room -= blocks
        return chosen

    def _forget_old(self, now: float) -> None:
        self._settled_at = {name: at for name, at in self._settled_at.items() if at > now}
        self._overloads = {
            name: overload
            for name, overload in self._overloads.items()
            if now - overload.seen_at < _FORGET_AFTER_S
        }


def _requests(stats: EngineStats) -> int:
    return stats.running + stats.waiting


def spare_blocks(stats: EngineStats) -> int:
    """Net of queued prompts, so it can be negative."""
    return stats.free_blocks - stats.queued_blocks


def _load(stats: EngineStats) -> tuple[int, int]:
    return _requests(stats), -spare_blocks(stats)


def _is_backed_up(stats: EngineStats) -> bool:
    return stats.waiting > 0 and (stats.longest_wait_s >= _LONG_WAIT_S or spare_blocks(stats) < 0)


def _can_take(stats: EngineStats) -> bool:
    return spare_blocks(stats) > 0 and not _is_backed_up(stats)


def _surplus_queue(source: EngineStats, target: EngineStats) -> int:
    """Half of a queue that stands still, or more if that evens the two out."""
    if not _is_backed_up(source) or 2 * target.queued_blocks >= source.queued_blocks:
        return 0
    gap = max(_requests(source) - _requests(target), source.waiting - target.waiting + 1, 0)
    return min(gap // 2, source.waiting)


def _surplus_streams(source: EngineStats, target: EngineStats, is_shedding: bool) -> int:
    """It takes a wide gap to start, and then goes on until the two are nearly even."""
    fewer, gap = _requests(target), _requests(source) - _requests(target)
    if target.total_blocks - spare_blocks(target) > source.total_blocks - spare_blocks(source):
        return 0  # its few requests are the larger load
    least_gap = 2 + fewer // 8 if is_shedding else 4 + fewer // 2
    return min(gap // 2, _MOST_STREAMS) if gap >= least_gap else 0
