"""A replica's KV as the rest of the cluster reaches it: what it fetches, gives and counts."""

import asyncio
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from shoal.cluster.background import Chores
from shoal.cluster.transfer.giver import PageGiver, RunPrompt
from shoal.cluster.transfer.taker import Haul, PageTaker
from shoal.cluster.transfer.visits import DeskVisits
from shoal.cluster.transport import wire
from shoal.cluster.transport.channel import Channel
from shoal.cluster.transport.line import BulkLine
from shoal.engine.messages import EngineStats, Request

if TYPE_CHECKING:
    from shoal.engine.loop import EngineLoop

_WARM_SHARE = 0.25  # of the pool, since every copy of a prefix is room that another lacks
_MOST_WARM_BYTES = 4 << 30
_NEW_FOR_S = 60.0  # after which its own cache is the better guess


class Depot:
    def __init__(self, run_prompt: RunPrompt) -> None:
        self.key: str | None = None  # None until it has an engine with pages
        self._counts: defaultdict[str, Any] = defaultdict(int)
        self._giver = PageGiver(self._counts, run_prompt)
        self._chores = Chores()
        self._prefetches: dict[str, asyncio.Task[None]] = {}
        self._num_fetching = self._blocks_awaited = self._warm_bytes = 0

    @property
    def is_giving(self) -> bool:
        return bool(self._giver.lines)

    def open(self, engine: "EngineLoop") -> None:
        """Again after new weights, whose cache starts cold too."""
        if (desk := engine.pages) is None:
            return
        self._capacity = engine.capacity
        self.key, self._visits = desk.key, DeskVisits(desk)
        self._taker = PageTaker(self._visits, self._counts)
        self._opened_at = time.monotonic()
        self._warm_bytes = min(int(_WARM_SHARE * desk.pool_bytes), _MOST_WARM_BYTES)

    def close(self) -> None:
        self._giver.lines.cancel()
        self._chores.cancel()

    def serve(self, line: BulkLine) -> None:
        if self.key is None:
            line.close()
        else:
            self._giver.serve(line, self._visits)

    async def fetch_for(self, request: Request, order: wire.FetchOrder) -> Haul:
        """Meanwhile the request counts as waiting."""
        blocks = self._capacity.blocks_for(len(request.prompt_ids))
        self._num_fetching += 1
        self._blocks_awaited += blocks
        try:
            return await self._taker.fetch(order, request)
        finally:
            self._num_fetching -= 1
            self._blocks_awaited -= blocks

    def prefetch(self, channel: Channel, message: wire.Prefetch) -> None:
        async def fetch() -> None:
            haul = await self._taker.fetch(message.fetch)
            self._counts["handovers"] += 1
            channel.send(wire.Fetched(message.attempt_id, haul.tokens))

        task = self._prefetches[message.attempt_id] = self._chores.start(fetch())
        task.add_done_callback(lambda _: self._prefetches.pop(message.attempt_id))

    def cancel(self, attempt_id: str) -> None:
        if task := self._prefetches.get(attempt_id):
            task.cancel()

    def warm(self, message: wire.Warm) -> None:
        """Every gateway asks, and the first is enough."""
        most_bytes, self._warm_bytes = self._warm_bytes, 0
        if most_bytes and time.monotonic() < self._opened_at + _NEW_FOR_S:
            self._chores.start(self._taker.warm(message.sources, most_bytes))

    def counted_into(self, stats: EngineStats) -> EngineStats:
        return replace(
            stats,
            waiting=stats.waiting + self._num_fetching,
            queued_blocks=stats.queued_blocks + self._blocks_awaited,
            **self._counts,
        )
