"""The router: picks a replica for each request and books the blocks that it will need."""

import time
from collections.abc import Callable

from shoal.cluster.routing.ledger import Booking, Ledger, ReplicaLoad
from shoal.cluster.routing.messages import (
    Placement,
    PlacementRequest,
    ReplicaReport,
    RouterSnapshot,
)
from shoal.cluster.routing.policies import DEFAULT_POLICY, POLICIES, PolicyName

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

    def place(self, request: PlacementRequest) -> Placement | None:
        """Choose a replica and book it. None if no candidate is accepting."""
        now = self._clock()
        self._ledger.expire(now)
        replicas = self._eligible(request.candidates, now)
        booking = self._ledger.bookings.get(request.booking_id)
        if booking is None or booking.replica not in replicas:
            self._ledger.release(request.booking_id)
            if not replicas:
                return None
            cached = self._ledger.cached_blocks(request.block_hashes)
            chosen = self._policy.choose(replicas, cached)
            booking = self._booking(request, chosen, cached.get(chosen.id, 0), now)
            self._ledger.book(request.booking_id, booking)
        return Placement(booking.replica.id, booking.cached_blocks)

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
        booked = {replica_id: ledger.booked_blocks(replica_id) for replica_id in ledger.replicas}
        return RouterSnapshot(self._policy_name, len(ledger.bookings), booked)

    def _eligible(self, candidates: list[str] | None, now: float) -> list[ReplicaLoad]:
        known = self._ledger.replicas
        if candidates is None:
            loads = list(known.values())
        else:
            loads = [known.get(name) or self._ledger.replica(name, now) for name in candidates]
        responsive = [load for load in loads if load.accepting and not load.silent]
        return responsive or [load for load in loads if load.accepting]

    def _booking(
        self, request: PlacementRequest, replica: ReplicaLoad, cached_blocks: int, now: float
    ) -> Booking:
        output_tokens = OUTPUT_GUESS_TOKENS
        if request.output_tokens is not None:
            output_tokens = min(output_tokens, request.output_tokens)
        prefill_blocks = max(self._blocks(request.prompt_tokens) - cached_blocks, 1)
        return Booking(
            replica=replica,
            hashes=request.block_hashes,
            cached_blocks=cached_blocks,
            prefill_blocks=prefill_blocks,
            blocks=prefill_blocks + request.sequences * self._blocks(output_tokens),
            expires_at=now + self._booking_ttl_s,
        )

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
