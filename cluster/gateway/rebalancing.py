"""Offers this gateway's requests to the router, and makes the moves that the router orders."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, Protocol

from shoal.cluster.gateway.dispatcher import Dispatcher
from shoal.cluster.gateway.fleet import ReplicaLink
from shoal.cluster.gateway.stream import TrackedRequest
from shoal.cluster.routing.messages import Movable, Move, MoveOffer
from shoal.cluster.routing.rebalancing import (
    LEAST_TOKENS_LEFT,
    MOST_OFFERED,
    MOVED_AGAIN_AFTER_S,
    OFFER_INTERVAL_S,
)

_LONGEST_MOVE_S = 30.0  # after which it no longer holds up others


class Arbiter(Protocol):
    async def rebalance(self, offer: MoveOffer) -> list[Move]:
        """Nothing while the router is down."""


class _Underway(NamedTuple):
    move: Move
    tracked: TrackedRequest
    began_at: float


class Rebalancing:
    def __init__(self, dispatcher: Dispatcher, router: Arbiter) -> None:
        self._dispatcher, self._fleet, self._router = dispatcher, dispatcher.fleet, router
        self._underway: list[_Underway] = []

    async def run(self) -> None:
        while True:
            await asyncio.sleep(OFFER_INTERVAL_S)
            await self.offer()

    async def offer(self) -> None:
        self._underway = [each for each in self._underway if self._is_unsettled(each)]
        moves = [each.move for each in self._underway]
        unsettled = sorted({name for move in moves for name in (move.source_id, move.target_id)})
        # A stream keeps its bits only among replicas with the same weights and arithmetic.
        alike = defaultdict(list)
        for link in self._fleet.ready():
            alike[link.fingerprint].append(link)
        for links in alike.values():
            if len(links) > 1 and any(link.requests for link in links):
                movables = {link.id: [*islice(_movables(link), MOST_OFFERED)] for link in links}
                for move in await self._router.rebalance(MoveOffer(movables, unsettled)):
                    self._make(move)

    def _make(self, move: Move) -> None:
        """The request may have ended, and either replica gone, while the router decided."""
        source, target = map(self._fleet.links.get, (move.source_id, move.target_id))
        tracked = source.requests.get(move.id) if source else None
        if tracked and target and self._dispatcher.move(tracked, target, move.takes_kv):
            self._underway.append(_Underway(move, tracked, time.monotonic()))

    def _is_unsettled(self, underway: _Underway) -> bool:
        move, attempt = underway.move, underway.tracked.attempt
        if attempt is None or move.target_id not in self._fleet.links:
            return False
        is_recent = time.monotonic() - underway.began_at < _LONGEST_MOVE_S
        return is_recent and (attempt.id == move.id or attempt.awaits_kv)


def _movables(link: ReplicaLink) -> Iterator[Movable]:
    """The newest first."""
    recent = time.monotonic() - MOVED_AGAIN_AFTER_S
    for tracked in reversed(link.requests.values()):
        attempt = tracked.attempt
        if attempt is None or not attempt.accepted or attempt.awaits_kv or tracked.is_suspect:
            continue
        has_just_moved = tracked.attempts > 1 and attempt.sent_at > recent
        # Beams send nothing until they end, so silence does not show that they still wait.
        if tracked.keeps_work_if_moved and not has_just_moved and not _is_ending(tracked):
            yield Movable(attempt.id, tracked.num_tokens, attempt.has_output)


def _is_ending(tracked: TrackedRequest) -> bool:
    options = tracked.request.options
    generated = (tracked.num_tokens - len(tracked.request.prompt_ids)) // options.num_choices
    limit = options.max_new_tokens
    return generated > 0 and limit is not None and limit - generated < LEAST_TOKENS_LEFT
