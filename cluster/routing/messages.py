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
    added: list[BlockHash] = []
    removed: list[BlockHash] = []
    full: bool = False  # `added` is the whole cache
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


class RouterSnapshot(msgspec.Struct, frozen=True):
    policy: str
    bookings: int
    booked_blocks: dict[str, int]  # by replica
