"""What replicas and gateways tell the router, and what it answers."""

import msgspec

from shoal.engine.inputs import BlockHash
from shoal.engine.messages import EngineStats


class ReplicaReport(msgspec.Struct, frozen=True):
    """One replica's load now, and how its prefix cache changed since its previous report."""

    replica_id: str
    sequence: int  # one more than in the previous report
    stats: EngineStats
    admitted: list[str] = []  # bookings whose requests `stats` has begun to count
    added: list[BlockHash] = []  # now in its pool or in host memory
    removed: list[BlockHash] = []
    on_disk: list[BlockHash] = []  # now there alone
    full: bool = False  # `added` and `on_disk` are the whole cache
    accepting: bool = True  # False while it drains or is broken


class PlacementRequest(msgspec.Struct, frozen=True):
    booking_id: str  # asking again under the same id books once
    prompt_tokens: int
    output_tokens: int | None = None  # the most that each sequence may generate
    sequences: int = 1  # choices or beams
    block_hashes: list[BlockHash] = []  # of the prompt, from `inputs.block_hashes`
    candidates: list[str] | None = None  # None allows every replica that reports
    adapter: str | None = None  # its digest


class ChosenReplica(msgspec.Struct, frozen=True):
    replica_id: str
    cached_blocks: int  # of the prompt, as far as the router knows
    source_id: str | None = None  # a replica that has more of it, and is worth fetching from


class Movable(msgspec.Struct, array_like=True, frozen=True):
    """A request that its gateway could take to another replica."""

    id: str
    tokens: int  # that it holds KV for, or will
    has_output: bool


class MoveOffer(msgspec.Struct, frozen=True):
    """One gateway's requests on replicas that can stand in for each other."""

    movables: dict[str, list[Movable]]  # for each of those replicas, the newest first
    unsettled: list[str] = []  # replicas that its earlier moves have yet to leave or reach


class Move(msgspec.Struct, frozen=True):
    id: str  # a `Movable`'s
    source_id: str
    target_id: str
    takes_kv: bool = True  # False where the target computes faster than it fetches


class RouterSnapshot(msgspec.Struct, frozen=True):
    policy: str
    bookings: int
    booked_blocks: dict[str, int]  # by replica
    moves: int = 0  # that it has ordered, to even out the load
