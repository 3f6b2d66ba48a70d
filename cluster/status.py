"""The state of a cluster, as `/status` and `GetStatus` give it."""

from typing import Literal

from pydantic import BaseModel


class RankStatus(BaseModel):
    pid: int
    device: str
    kv_heads: int
    node: str | None = None


class ReplicaStatus(BaseModel):
    id: str
    state: Literal["starting", "ready", "draining", "dead"]
    reason: str | None = None  # why it is not ready
    total_blocks: int = 0
    free_blocks: int = 0
    booked_blocks: int = 0
    running: int = 0
    waiting: int = 0
    served: int = 0
    kernels: str | None = None
    repeatable: bool | None = None  # whether the same request gives the same bits
    ranks: list[RankStatus] = []


class RouterStatus(BaseModel):
    pid: int | None  # None while it is down
    policy: str
    bookings: int = 0


class ClusterStatus(BaseModel):
    model: str
    router: RouterStatus
    replicas: list[ReplicaStatus]
    queued: int = 0  # requests that wait at this gateway for a replica
    max_model_len: int | None = None
    last_death: str | None = None  # which replica was last lost, and why
    pending: str | None = None  # why a wanted replica has not started
