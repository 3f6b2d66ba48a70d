"""The router: picks a replica for each request and books the blocks that it will need."""

import time
from collections.abc import Callable

from shoal.cluster.routing.ledger import Booking, Ledger
from shoal.cluster.routing.messages import (
    ChosenReplica,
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

# Most answers stop far short of their limit, so a booking counts no more output than this.
OUTPUT_GUESS_TOKENS = 256


class Router:
    """For one thread. No method blocks, so it serves as an actor as it stands.

    A booking ends when its replica reports the request, on `release`, or after `booking_ttl_s`.
    A router that gets no reports balances on its bookings alone.
    """

    def __init__(
        self,
        block_size: int,
        policy: PolicyName = DEFAULT_POLICY,
        *,
        booking_ttl_s: float = 10.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._block_size = block_size
        self._policy_name = policy
        self._policy = POLICIES[policy]()
        self._booking_ttl_s = booking_ttl_s
        self._clock = clock
        self._ledger = Ledger()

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
            needed = self._blocks(request.prompt_tokens) + request.sequences * ledger.state_blocks
            if request.adapter:
                holding = ledger.holding(request.adapter, slots)
                slots = slots[preferring(holding, ledger.loads(slots), needed)]
            cached = ledger.cached_blocks(request.block_hashes, slots)
            prompt = PromptBlocks(needed, self._block_size, cached)
            chosen = self._policy.choose(ledger.loads(slots), prompt)
            booking = self._booking(request, int(slots[chosen]), int(cached[chosen]), now)
            ledger.book(request.booking_id, booking)
        return ChosenReplica(ledger.replica_id(booking.slot), booking.cached_blocks)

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
        return RouterSnapshot(self._policy_name, len(ledger.bookings), ledger.booked_blocks())

    def _booking(
        self, request: PlacementRequest, slot: int, cached_blocks: int, now: float
    ) -> Booking:
        output_tokens = OUTPUT_GUESS_TOKENS
        if request.output_tokens is not None:
            output_tokens = min(output_tokens, request.output_tokens)
        prefill_blocks = max(self._blocks(request.prompt_tokens) - cached_blocks, 1)
        each = self._blocks(output_tokens) + self._ledger.state_blocks
        return Booking(
            slot=slot,
            hashes=request.block_hashes,
            cached_blocks=cached_blocks,
            prefill_blocks=prefill_blocks,
            blocks=prefill_blocks + request.sequences * each,
            expires_at=now + self._booking_ttl_s,
            adapter=request.adapter,
        )

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
