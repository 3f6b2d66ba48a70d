"""Asks the router where requests go, where their KV is, and who computes the long prompts."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from msgspec.structs import replace

from shoal.cluster.config.model import Config
from shoal.cluster.gateway import affinity
from shoal.cluster.gateway.fleet import Fleet, ReplicaLink
from shoal.cluster.gateway.stream import TrackedRequest
from shoal.cluster.routing.messages import ChosenReplica, PlacementRequest
from shoal.cluster.transport import wire
from shoal.engine.messages import Request
from shoal.engine.prompt_forms import CONTINUED, PromptForm
from shoal.engine.tiers.prefixes import prefixes_of

T = TypeVar("T")

_TURN_S = 0.005  # of hashing prompts and encoding options, after which the streams get the loop


class Placer(Protocol):
    async def place(self, requests: list[PlacementRequest]) -> list[ChosenReplica | None]:
        """A replica for each request, or None where the router gave no answer."""

    def release(self, booking_ids: list[str]) -> None: ...

    def forget(self, replica_id: str) -> None: ...


@dataclass(slots=True)
class Destination:
    """Any of its replicas may be lost before it is used."""

    link: ReplicaLink | None = None
    source: ReplicaLink | None = None  # of KV, for the prefill replica if there is one
    prefiller: ReplicaLink | None = None


class Placing:
    def __init__(self, config: Config, fleet: Fleet, router: Placer) -> None:
        self.form = CONTINUED
        self.lacked_prefiller_at = -math.inf
        self._config, self._fleet, self._router = config, fleet, router

    async def choose(
        self, batch: list[TrackedRequest], requests: list[Request], links: list[ReplicaLink]
    ) -> list[Destination]:
        if len(self._fleet.links) == 1 and not self._config.max_prefill_replicas:
            return [Destination() for _ in batch]
        asked = []
        async for tracked, request in in_turns(zip(batch, requests, strict=True)):
            candidates = [link.id for link in affinity.eligible(tracked.stream, links)]
            wanted = placement_request(request, self.form, self._config)
            asked.append(replace(wanted, candidates=candidates))
        answers = await self._router.place(asked)
        places = [self._destination(answer) for answer in answers]
        long = [
            (place, wanted)
            for place, wanted, answer, tracked in zip(places, asked, answers, batch, strict=True)
            # One that may have brought a replica down is not given a second to try it on.
            if self._is_long(wanted, answer) and tracked.suspicion <= 1
        ]
        if long:
            await self._choose_prefillers(long)
        return places

    def fetch_order(
        self, request: Request, link: ReplicaLink, place: Destination
    ) -> wire.FetchOrder | None:
        """Strikes from `place` the replicas that can give `link` nothing."""
        if place.prefiller and not place.prefiller.can_give(link):
            place.prefiller = None
        taker = place.prefiller or link
        if place.source and (place.source is taker or not place.source.can_give(taker)):
            place.source = None
        if not (self._config.prefix_caching and (place.source or place.prefiller)):
            return None
        prefixes = [*filter(None, prefixes_of(request, self.form, self._config.block_size))]
        source, prefiller = (
            each.member.endpoint if each else None for each in (place.source, place.prefiller)
        )
        return wire.FetchOrder(prefixes, source, prefiller) if prefixes else None

    def _destination(self, answer: ChosenReplica | None) -> Destination:
        if answer is None:
            return Destination()
        links = self._fleet.links
        return Destination(links.get(answer.replica_id), links.get(answer.source_id or ""))

    def _is_long(self, wanted: PlacementRequest, answer: ChosenReplica | None) -> bool:
        config = self._config
        uncached = len(wanted.block_hashes) - (answer.cached_blocks if answer else 0)
        is_long = uncached * config.block_size >= config.prefill_threshold
        return is_long and config.max_prefill_replicas > 0

    async def _choose_prefillers(self, long: list[tuple[Destination, PlacementRequest]]) -> None:
        if not (prefillers := self._fleet.prefillers()):
            self.lacked_prefiller_at = time.monotonic()
            return
        # By then the autoscaler has asked for more, and meanwhile the decoding replicas help out.
        limit_s = 2 * self._config.autoscaling.target_queue_delay_s
        prefillers = [x for x in prefillers if x.snapshot.stats.longest_wait_s < limit_s]
        if not (names := [link.id for link in prefillers]):
            return
        asked = [
            replace(
                wanted,
                booking_id=wire.prefill_id(wanted.booking_id),
                output_tokens=1,
                sequences=1,
                candidates=names,
            )
            for _, wanted in long
        ]
        prefillers.sort(key=lambda link: link.snapshot.stats.queued_blocks)
        for index, answer in enumerate(await self._router.place(asked)):
            place, own = long[index][0], self._destination(answer)
            place.prefiller = own.link or prefillers[index % len(prefillers)]
            place.source = own.source


def placement_request(request: Request, form: PromptForm, config: Config) -> PlacementRequest:
    """What the router needs to know of an attempt."""
    options, prefixes = request.options, prefixes_of(request, form, config.block_size)
    return PlacementRequest(
        booking_id=request.id,
        prompt_tokens=len(request.prompt_ids) + sum(len(c.token_ids) for c in request.resume or ()),
        output_tokens=options.max_new_tokens,
        sequences=options.num_sequences,
        block_hashes=next(prefixes, []) if config.prefix_caching else [],
        adapter=request.adapter.digest if request.adapter else None,
    )


async def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """The work on each item is as large as its client made it, so let other tasks run between."""
    ends_at = time.monotonic() + _TURN_S
    for item in items:
        if time.monotonic() >= ends_at:
            await asyncio.sleep(0)
            ends_at = time.monotonic() + _TURN_S
        yield item
