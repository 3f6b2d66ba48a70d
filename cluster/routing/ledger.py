"""The router's picture of the replicas: what each last reported, and what is on its way there.

All of it is soft state. A new ledger is complete again after two reports from every replica.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shoal.cluster.routing.fetching import ASSUMED_COST, FetchCost, Holdings, Source, best_source
from shoal.cluster.routing.messages import ReplicaReport
from shoal.cluster.routing.prefix_index import PrefixIndex
from shoal.engine.inputs import BlockHash
from shoal.engine.messages import EngineStats

SILENT_AFTER_S = 5.0  # a replica this quiet is the last choice
FORGET_AFTER_S = 60.0

_RESPONSIVE, _SILENT, _REFUSING = range(3)

Column = NDArray[np.int64]


class Loads(NamedTuple):
    """What a policy sees: one entry per replica, with the bookings already counted in."""

    free_blocks: Column  # net of queued prompts, so it can be negative
    prefill_blocks: Column  # prompt blocks to compute before a new request's turn
    requests: Column
    last_turn: Column  # the number of the last placement that chose it


@dataclass(frozen=True, slots=True)
class Booking:
    slot: int
    hashes: Sequence[BlockHash]
    cached_blocks: int
    prefill_blocks: int
    blocks: int  # the uncached prompt, a guess at the output, and any recurrent state
    expires_at: float
    adapter: str | None = None
    source_id: str | None = None

    @property
    def first_new_block(self) -> BlockHash:
        return self.hashes[self.cached_blocks] if self.cached_blocks < len(self.hashes) else b""


@dataclass(slots=True)
class _Replica:
    id: str
    heard_at: float
    total_blocks: int
    sequence: int | None = None  # of its last report
    in_sync: bool = False  # whether the index has had every change of its cache
    adapters: Sequence[str] = ()  # resident
    stats: EngineStats | None = None
    on_disk: set[BlockHash] = field(default_factory=set)  # and in no other tier
    fetch_cost: FetchCost = field(default_factory=FetchCost)
    bookings: dict[str, Booking] = field(default_factory=dict)


class Ledger:
    """Each replica has a slot: its place in every column, and its bit in the prefix index."""

    def __init__(self) -> None:
        self.bookings: OrderedDict[str, Booking] = OrderedDict()  # soonest to expire first
        self._slots: dict[str, int] = {}
        self._replicas: dict[int, _Replica] = {}
        self._loads = Loads(*(np.zeros(0, np.int64) for _ in Loads._fields))
        self._standing = np.zeros(0, np.int64)
        self._can_send = np.zeros(0, np.bool_)  # its KV, which one that drains still does
        self._fetch_costs = np.zeros(0)
        self._with_disks: set[int] = set()
        self._index = PrefixIndex()
        # Bookings by the first block that they will add to a cache, and by slot. A burst that
        # shares a cold prefix finds it here before any replica has computed it.
        self._incoming: dict[BlockHash, dict[int, Booking]] = {}
        self.state_blocks = 0  # of each sequence; the same on every replica
        self._turns = 0
        self._next_sweep = 0.0

    def apply(self, report: ReplicaReport, now: float) -> bool:
        """Take a report in. Return whether the replica should send its whole cache."""
        slot = self._slot(report.replica_id, now)
        replica = self._replicas[slot]
        for booking_id in replica.bookings.keys() & report.admitted:
            self.release(booking_id)
        if replica.sequence is not None and report.sequence <= replica.sequence:
            return not replica.in_sync  # overtaken by a newer one

        if report.full:
            self._index.forget(slot)
            replica.on_disk.clear()
        self._index.update(slot, report.added + report.on_disk, report.removed)
        if replica.on_disk:
            replica.on_disk.difference_update(report.added, report.removed)
        if report.on_disk:
            replica.on_disk.update(report.on_disk)
            self._with_disks.add(slot)
        follows = replica.in_sync and report.sequence - 1 == replica.sequence
        replica.in_sync, replica.sequence = report.full or follows, report.sequence
        replica.heard_at, replica.total_blocks = now, report.stats.total_blocks

        stats, loads, replica.adapters = report.stats, self._loads, report.stats.adapters
        self._standing[slot] = _RESPONSIVE if report.accepting else _REFUSING
        replica.stats, self._can_send[slot] = stats, True
        self._fetch_costs[slot] = replica.fetch_cost.update(stats, now)
        loads.free_blocks[slot] = stats.free_blocks - stats.queued_blocks
        self.state_blocks = stats.state_blocks  # they take room, and no time
        loads.prefill_blocks[slot] = max(stats.queued_blocks - stats.waiting * self.state_blocks, 0)
        loads.requests[slot] = stats.running + stats.waiting
        for booking in replica.bookings.values():
            self._count(booking, +1)
        return not replica.in_sync

    def eligible(self, candidates: Sequence[str] | None, now: float) -> Column:
        """The slots of the candidates that respond, or failing any, of those that are silent."""
        names = self._slots if candidates is None else candidates
        try:
            slots = np.fromiter(map(self._slots.__getitem__, names), np.int64)
        except KeyError:
            slots = np.array([self._slot(name, now) for name in names], np.int64)
        standing = self._standing[slots]
        return slots[standing == standing.min(initial=_SILENT)] if standing.any() else slots

    def loads(self, slots: Column) -> Loads:
        return Loads(*[column[slots] for column in self._loads])

    def responsive(self, replica_ids: Iterable[str]) -> dict[str, EngineStats]:
        """The last figures of those that report and accept, with their bookings counted in."""
        slots = (self._slots[name] for name in replica_ids if name in self._slots)
        replicas = (self._replicas[slot] for slot in slots if self._standing[slot] == _RESPONSIVE)
        return {
            each.id: _with_bookings(each.stats, each.bookings) for each in replicas if each.stats
        }

    def holdings(self, hashes: Sequence[BlockHash]) -> Holdings:
        depths = self._index.match(hashes, len(self._standing))
        on_disk = np.zeros_like(depths)
        for slot in self._with_disks:
            depth, names = int(depths[slot]), self._replicas[slot].on_disk
            if depth and hashes[depth - 1] in names:  # memory gives up a prompt's end first
                on_disk[slot] = depth - bisect_left(hashes, True, 0, depth, key=names.__contains__)
        return Holdings(depths, on_disk)

    def source(self, holdings: Holdings) -> Source | None:
        return best_source(holdings, self._can_send, self._loads.requests)

    def fetch_costs(self, slots: Column) -> NDArray[np.float64]:
        return self._fetch_costs[slots]

    def slow_to_fetch(self) -> set[str]:
        return {name for name, slot in self._slots.items() if self._fetch_costs[slot] >= 1}

    def cached_blocks(self, hashes: Sequence[BlockHash], held: Column, slots: Column) -> Column:
        """How many leading blocks each replica has, or will have from requests booked there."""
        depths = held.copy()
        if self._incoming:
            for start in set(depths.tolist()) - {len(hashes)}:
                for slot, booking in self._incoming.get(hashes[start], {}).items():
                    depths[slot] = max(depths[slot], _shared_blocks(hashes, booking.hashes))
        return depths[slots]

    def holding(self, adapter: str, slots: Column) -> NDArray[np.bool_]:
        """Which replicas have an adapter resident, or will have for a request booked there."""
        return np.array(
            [
                adapter in own.adapters or any(b.adapter == adapter for b in own.bookings.values())
                for own in map(self._replicas.__getitem__, slots.tolist())
            ]
        )

    def replica_id(self, slot: int) -> str:
        return self._replicas[slot].id

    def booked_blocks(self) -> dict[str, int]:
        replicas = self._replicas.values()
        return {r.id: sum(booking.blocks for booking in r.bookings.values()) for r in replicas}

    def book(self, booking_id: str, booking: Booking) -> None:
        self._turns += 1
        self._loads.last_turn[booking.slot] = self._turns
        self.bookings[booking_id] = self._replicas[booking.slot].bookings[booking_id] = booking
        self._count(booking, +1)
        if first_new := booking.first_new_block:
            self._incoming.setdefault(first_new, {}).setdefault(booking.slot, booking)

    def release(self, booking_id: str) -> None:
        booking = self.bookings.pop(booking_id, None)
        if booking is None:
            return
        del self._replicas[booking.slot].bookings[booking_id]
        self._count(booking, -1)
        incoming = self._incoming.get(booking.first_new_block, {})
        if incoming.get(booking.slot) is booking:
            del incoming[booking.slot]
            if not incoming:
                del self._incoming[booking.first_new_block]

    def forget(self, replica_id: str) -> None:
        if (slot := self._slots.pop(replica_id, None)) is not None:
            for booking_id in list(self._replicas[slot].bookings):
                self.release(booking_id)
            self._index.forget(slot)
            self._with_disks.discard(slot)
            del self._replicas[slot]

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
        for slot, replica in list(self._replicas.items()):
            if now - replica.heard_at > FORGET_AFTER_S and not replica.bookings:
                self.forget(replica.id)
            elif now - replica.heard_at > SILENT_AFTER_S and replica.sequence is not None:
                self._standing[slot] = max(self._standing[slot], _SILENT)
                self._can_send[slot] = False

    def _slot(self, replica_id: str, now: float) -> int:
        """A replica that has not reported yet is taken to be idle, and as large as the largest."""
        if replica_id not in self._slots:
            slot = min(set(range(len(self._replicas) + 1)) - self._replicas.keys())
            if slot == len(self._standing):
                self._loads = Loads(*(np.append(column, 0) for column in self._loads))
                self._standing = np.append(self._standing, 0)
                self._can_send = np.append(self._can_send, False)
                self._fetch_costs = np.append(self._fetch_costs, 0)
            size = max((replica.total_blocks for replica in self._replicas.values()), default=0)
            for column in self._loads:
                column[slot] = 0
            self._loads.free_blocks[slot], self._standing[slot] = size, _RESPONSIVE
            self._can_send[slot], self._fetch_costs[slot] = False, ASSUMED_COST
            self._slots[replica_id], self._replicas[slot] = slot, _Replica(replica_id, now, size)
        return self._slots[replica_id]

    def _count(self, booking: Booking, sign: int) -> None:
        self._loads.free_blocks[booking.slot] -= sign * booking.blocks
        self._loads.prefill_blocks[booking.slot] += sign * booking.prefill_blocks
        self._loads.requests[booking.slot] += sign


def _with_bookings(stats: EngineStats, bookings: dict[str, Booking]) -> EngineStats:
    blocks = sum(booking.blocks for booking in bookings.values())
    return msgspec.structs.replace(
        stats, running=stats.running + len(bookings), queued_blocks=stats.queued_blocks + blocks
    )


def _shared_blocks(a: Sequence[BlockHash], b: Sequence[BlockHash]) -> int:
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[i] != b[i])
