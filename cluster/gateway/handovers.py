"""Moves streams with their KV, and empties the replicas that are leaving.

A stream runs on while its heir copies the bulk of its KV. It pauses only for what it has added
meanwhile, so the pause does not grow with its length.
"""

import random
import time
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from shoal.cluster.config.model import Config
from shoal.cluster.gateway.fleet import Fleet, ReplicaLink
from shoal.cluster.gateway.placing import Destination, Placing
from shoal.cluster.gateway.stream import Attempt, TrackedRequest
from shoal.cluster.history import Ending
from shoal.cluster.routing.rebalancing import spare_blocks
from shoal.cluster.transport import wire

AT_ONCE = 8  # from one replica, so that what is copied ahead is not evicted before it is used
_WARM_SOURCES = 3


class Mover(Protocol):
    def send_on(self, tracked: TrackedRequest, place: Destination, ending: Ending) -> Attempt:
        """End its attempt, and start the next one there."""

    def requeue(self, tracked: TrackedRequest, ending: Ending) -> None: ...

    def heirs_of(self, tracked: TrackedRequest) -> list[ReplicaLink]:
        """The replicas that may take it now."""


class _Copying(NamedTuple):
    tracked: TrackedRequest
    source: ReplicaLink
    heir: ReplicaLink
    ending: Ending
    began_at: float


class Handovers:
    def __init__(self, config: Config, fleet: Fleet, placing: Placing, mover: Mover) -> None:
        self._config, self._fleet, self._placing, self._mover = config, fleet, placing, mover
        self._copying: dict[str, _Copying] = {}  # by the id of the attempt that is to end

    def start(self, tracked: TrackedRequest, heir: ReplicaLink, ending: Ending) -> bool:
        """Returns False if the request is on no replica, or is on its way already."""
        attempt = tracked.attempt
        source = attempt and self._fleet.links.get(attempt.link.id)
        if not (attempt and source) or attempt.id in self._copying or source is heir:
            return False
        # Until its next snapshot, so that others do not count on the same room.
        stats, blocks = heir.snapshot.stats, self._blocks(tracked)
        heir.snapshot.stats = replace(
            stats, waiting=stats.waiting + 1, queued_blocks=stats.queued_blocks + blocks
        )
        place = Destination(heir, source)
        if order := self._placing.fetch_order(tracked.as_it_stands(), heir, place):
            self._copying[attempt.id] = _Copying(tracked, source, heir, ending, time.monotonic())
            heir.channel.send(wire.Prefetch(attempt.id, order))
        else:
            self._mover.send_on(tracked, place, ending)
        return True

    def on_copied(self, attempt_id: str, tokens: int) -> None:
        copying = self._copying.pop(attempt_id, None)
        # Meanwhile the heir may have taken other weights, or a suspect.
        if copying and copying.heir in self._mover.heirs_of(copying.tracked):
            place = Destination(copying.heir, copying.source)
            attempt = self._mover.send_on(copying.tracked, place, copying.ending)
            attempt.queued_at, attempt.fetched_tokens = copying.began_at, tokens

    def abandon(self, attempt_id: str) -> None:
        if copying := self._copying.pop(attempt_id, None):
            copying.heir.channel.send(wire.Cancel(attempt_id))

    def on_lost(self, link: ReplicaLink) -> None:
        self._copying = {key: each for key, each in self._copying.items() if each.heir is not link}

    def is_needed(self, link: ReplicaLink) -> bool:
        """Whether a request is there, or is fetching from there."""
        return bool(link.requests) or any(
            attempt.source_id == link.id and attempt.awaits_kv
            for other in self._fleet.links.values()
            for tracked in other.requests.values()
            if (attempt := tracked.attempt)
        )

    def empty(self, link: ReplicaLink) -> None:
        """Go on with emptying a replica that is leaving. Call it until it no longer is."""
        is_hurried = link.snapshot.departure == "hurried"
        places = AT_ONCE - sum(each.source is link for each in self._copying.values())
        for attempt_id, tracked in list(link.requests.items()):
            if places <= 0:
                break
            if attempt_id in self._copying or attempt_id not in link.requests:
                continue
            heirs = self._mover.heirs_of(tracked)
            if not is_hurried:
                heirs = [each for each in heirs if self._costs_nothing(tracked, link, each)]
            if heirs:
                places -= self.start(tracked, max(heirs, key=_room), "drained")
            elif is_hurried:
                self._mover.requeue(tracked, "drained")
        if link.snapshot.departure and not self.is_needed(link):
            link.is_let_go = True
            link.channel.send(wire.LetGo())

    def warm(self, link: ReplicaLink) -> None:
        """Tell a replica that has become ready whose prefixes to copy."""
        others = [each for each in self._fleet.links.values() if each is not link]
        sources = [each.member.endpoint for each in others if each.can_give(link)]
        if sources and self._config.prefix_caching:
            link.channel.send(wire.Warm(random.sample(sources, min(len(sources), _WARM_SOURCES))))

    def _costs_nothing(self, tracked: TrackedRequest, link: ReplicaLink, heir: ReplicaLink) -> bool:
        stats, attempt = heir.snapshot.stats, tracked.attempt
        has_place = stats.running + stats.waiting < self._config.max_running
        if attempt is None or attempt.awaits_kv:  # a prefill replica may be computing it
            return False
        if not (has_place and _room(heir) >= self._blocks(tracked)):
            return False
        return self._config.prefix_caching and link.can_give(heir) and tracked.keeps_work_if_moved

    def _blocks(self, tracked: TrackedRequest) -> int:
        return -(-tracked.num_tokens // self._config.block_size)


def _room(link: ReplicaLink) -> int:
    return spare_blocks(link.snapshot.stats)
