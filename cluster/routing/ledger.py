"""The router's picture of the replicas: what each last reported, and what is on its way there.

All of it is soft state. A new ledger is complete again after two reports from every replica.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.cluster.routing.messages import ReplicaReport
from shoal.cluster.routing.prefix_index import PrefixIndex
from shoal.engine.prefix import BlockHash

SILENT_AFTER_S = 5.0  # a replica this quiet is the last choice
FORGET_AFTER_S = 60.0


@dataclass(slots=True, eq=False)
class ReplicaLoad:
    """What a policy sees of a replica. Bookings are already counted in."""

    id: str
    heard_at: float
    total_blocks: int = 0
    free_blocks: int = 0  # net of queued prompts and bookings, so it can be negative
    prefill_blocks: int = 0  # prompt blocks to compute before a new request's turn
    requests: int = 0
    last_turn: int = 0  # the number of the last placement that chose it
    accepting: bool = True
    silent: bool = False
    sequence: int | None = None  # of its last report
    in_sync: bool = False  # whether the index has had every change of its cache


@dataclass(frozen=True, slots=True)
class Booking:
    replica: ReplicaLoad
    hashes: Sequence[BlockHash]
    cached_blocks: int
    prefill_blocks: int
    blocks: int  # the uncached prompt and a guess at the output
    expires_at: float


class Ledger:
    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaLoad] = {}
        self.bookings: OrderedDict[str, Booking] = OrderedDict()  # soonest to expire first
        self._index = PrefixIndex()
        self._booked: dict[str, dict[str, Booking]] = {}  # by replica
        # Bookings by the first block that they will add to a cache. A burst that shares a cold
        # prefix finds it here before any replica has computed it.
        self._incoming: dict[BlockHash, dict[str, Booking]] = {}
        self._turns = 0
        self._next_sweep = 0.0

    def replica(self, replica_id: str, now: float) -> ReplicaLoad:
        """One that has not reported yet is taken to be idle, and as large as the largest."""
        if replica_id not in self.replicas:
            size = max((load.total_blocks for load in self.replicas.values()), default=0)
            self.replicas[replica_id] = ReplicaLoad(replica_id, now, size, size)
            self._booked[replica_id] = {}
        return self.replicas[replica_id]

    def apply(self, report: ReplicaReport, now: float) -> bool:
        """Take a report in. Return whether the replica should send its whole cache."""
        load = self.replica(report.replica_id, now)
        booked = self._booked[load.id]
        for booking_id in booked.keys() & report.admitted:
            self.release(booking_id)
        if load.sequence is not None and report.sequence <= load.sequence:
            return not load.in_sync  # overtaken by a newer one

        if report.full:
            self._index.forget(load.id)
        self._index.update(load.id, report.added, report.removed)
        load.in_sync = report.full or (load.in_sync and report.sequence - 1 == load.sequence)
        load.sequence, load.heard_at, load.silent = report.sequence, now, False
        load.accepting = report.accepting

        stats = report.stats
        load.total_blocks = stats.total_blocks
        load.free_blocks = stats.free_blocks - stats.queued_blocks
        load.prefill_blocks = stats.queued_blocks
        load.requests = stats.running + stats.waiting
        for booking in booked.values():
            _count(booking, +1)
        return not load.in_sync

    def cached_blocks(self, hashes: Sequence[BlockHash]) -> dict[str, int]:
        """How many leading blocks each replica has, or will have from requests booked there."""
        depths = self._index.match(hashes)
        for start in {0, *depths.values()} - {len(hashes)}:
            for booking in self._incoming.get(hashes[start], {}).values():
                shared = _shared_blocks(hashes, booking.hashes)
                depths[booking.replica.id] = max(shared, depths.get(booking.replica.id, 0))
        return depths

    def book(self, booking_id: str, booking: Booking) -> None:
        self._turns += 1
        booking.replica.last_turn = self._turns
        self.bookings[booking_id] = self._booked[booking.replica.id][booking_id] = booking
        _count(booking, +1)
        if first_new := _first_new_block(booking):
            self._incoming.setdefault(first_new, {}).setdefault(booking.replica.id, booking)

    def release(self, booking_id: str) -> None:
        booking = self.bookings.pop(booking_id, None)
        if booking is None:
            return
        del self._booked[booking.replica.id][booking_id]
        _count(booking, -1)
        first_new = _first_new_block(booking)
        if self._incoming.get(first_new, {}).get(booking.replica.id) is booking:
            del self._incoming[first_new][booking.replica.id]
            if not self._incoming[first_new]:
                del self._incoming[first_new]

    def booked_blocks(self, replica_id: str) -> int:
        return sum(booking.blocks for booking in self._booked[replica_id].values())

    def forget(self, replica_id: str) -> None:
        if replica_id in self.replicas:
            for booking_id in list(self._booked[replica_id]):
                self.release(booking_id)
            self._index.forget(replica_id)
            del self.replicas[replica_id], self._booked[replica_id]

    def expire(self, now: float) -> None:
        """Drop bookings that never arrived, and notice replicas that have gone quiet."""
        while self.bookings:
            booking_id, oldest = next(iter(self.bookings.items()))
            if oldest.expires_at > now:
                break
            self.release(booking_id)
        if now < self._next_sweep:
            return
        self._next_sweep = now + 1.0
        for load in list(self.replicas.values()):
            load.silent = load.sequence is not None and now - load.heard_at > SILENT_AFTER_S
            if now - load.heard_at > FORGET_AFTER_S and not self._booked[load.id]:
                self.forget(load.id)


def _count(booking: Booking, sign: int) -> None:
    booking.replica.free_blocks -= sign * booking.blocks
    booking.replica.prefill_blocks += sign * booking.prefill_blocks
    booking.replica.requests += sign


def _first_new_block(booking: Booking) -> BlockHash:
    is_all_cached = booking.cached_blocks >= len(booking.hashes)
    return b"" if is_all_cached else booking.hashes[booking.cached_blocks]


def _shared_blocks(a: Sequence[BlockHash], b: Sequence[BlockHash]) -> int:
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[i] != b[i])
