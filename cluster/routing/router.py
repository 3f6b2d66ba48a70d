"""The router: picks a replica for each request and books the blocks that it will need."""

import time
from collections.abc import Callable

import numpy as np

from shoal.cluster.routing.fetching import DISK_COST
from shoal.cluster.routing.ledger import Booking, Column, Ledger
from shoal.cluster.routing.messages import (
    ChosenReplica,
    Move,
    MoveOffer,
    PlacementRequest,
    ReplicaReport,
    RouterSnapshot,
)
from shoal.cluster.routing.policies import (
    DEFAULT_POLICY,
    POLICIES,
    PolicyName,
    PromptBlocks,
    preferring,
)
from shoal.cluster.routing.rebalancing import Rebalancer

# Most answers stop far short of their limit, so a booking counts no more output than this.
OUTPUT_GUESS_TOKENS = 256
_BOOKING_TTL_S = 10.0


class Router:
    """For one thread. No method blocks, so it serves as an actor as it stands.

    A booking ends when its replica reports the request, on `release`, or after `_BOOKING_TTL_S`.
    A router that gets no reports balances on its bookings alone.
    """

    def __init__(
        self,
        block_size: int,
        policy: PolicyName = DEFAULT_POLICY,
        *,
        fetches: bool = True,  # whether replicas may take prefixes from each other
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._block_size = block_size
        self._policy_name = policy
        self._policy = POLICIES[policy]()
        self._clock = clock
        self._fetches = fetches
        self._ledger = Ledger()
        self._rebalancer = Rebalancer(block_size)

    def place(self, request: PlacementRequest) -> ChosenReplica | None:
        """Choose a replica and book it. None if no candidate is accepting."""
        ledger, now = self._ledger, self._clock()
        ledger.expire(now)
        slots = ledger.eligible(request.candidates, now)
        booking = ledger.bookings.get(request.booking_id)
        if booking is None or booking.slot not in slots:
            ledger.release(request.booking_id)
            if not len(slots):
                return None
            booking = self._choose(request, slots, now)
            ledger.book(request.booking_id, booking)
        replica_id = ledger.replica_id(booking.slot)
        return ChosenReplica(replica_id, booking.cached_blocks, booking.source_id)

    def rebalance(self, offer: MoveOffer) -> list[Move]:
        """Which of a gateway's requests are to leave an overloaded replica."""
        now = self._clock()
        self._ledger.expire(now)
        loads = self._ledger.responsive(offer.movables)
        return self._rebalancer.decide(offer, loads, self._ledger.slow_to_fetch(), now)

    def report(self, report: ReplicaReport) -> bool:
        """Take a replica's report. True asks it to send its whole prefix cache next time."""
        now = self._clock()
        wants_full = self._ledger.apply(report, now)
        self._ledger.expire(now)
        return wants_full

    def release(self, booking_id: str) -> None:
        """Give up a booking, if it still stands."""
        self._ledger.release(booking_id)

    def forget(self, replica_id: str) -> None:
        """Drop a replica that has stopped or died, with its bookings."""
        self._ledger.forget(replica_id)

    def snapshot(self) -> RouterSnapshot:
        ledger = self._ledger
        ledger.expire(self._clock())
        booked, moves = ledger.booked_blocks(), self._rebalancer.num_moves
        return RouterSnapshot(self._policy_name, len(ledger.bookings), booked, moves)

    def _choose(self, request: PlacementRequest, slots: Column, now: float) -> Booking:
        ledger, hashes, size = self._ledger, request.block_hashes, self._block_size
        prompt_blocks = self._blocks(request.prompt_tokens)
        needed = prompt_blocks + request.sequences * ledger.state_blocks
        if request.adapter:
            holding = ledger.holding(request.adapter, slots)
            slots = slots[preferring(holding, ledger.loads(slots), needed)]
        holdings = ledger.holdings(hashes)
        cached = ledger.cached_blocks(hashes, holdings.blocks, slots)
        disk = (DISK_COST * holdings.on_disk[slots]).astype(np.int64)
        saved = np.zeros_like(cached)
        if source := ledger.source(holdings) if self._fetches else None:
            saved = source.saved_blocks(cached, ledger.fetch_costs(slots), size)
        prompt = PromptBlocks(needed, size, cached, disk, saved)
        chosen = self._policy.choose(ledger.loads(slots), prompt)

        slot, source_id = slots[chosen : chosen + 1], None
        # Blocks that an earlier booking will bring may not be there when this request arrives.
        if source and source.saved_blocks(holdings.blocks[slot], ledger.fetch_costs(slot), size)[0]:
            source_id = ledger.replica_id(source.slot)
        uncached = max(prompt_blocks - int(cached[chosen]), 1)
        output_tokens = OUTPUT_GUESS_TOKENS
        if request.output_tokens is not None:
            output_tokens = min(output_tokens, request.output_tokens)
        each = self._blocks(output_tokens) + ledger.state_blocks
        return Booking(
            slot=int(slots[chosen]),
            hashes=hashes,
            cached_blocks=int(cached[chosen]),
            prefill_blocks=max(uncached + int(disk[chosen] - saved[chosen]), 1),
            blocks=uncached + request.sequences * each,
            expires_at=now + _BOOKING_TTL_S,
            adapter=request.adapter,
            source_id=source_id,
        )

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
