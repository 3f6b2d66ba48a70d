"""The state of a cluster, as `/status` and `GetStatus` give it."""

from typing import Literal

from pydantic import BaseModel

Role = Literal["decode", "prefill"]  # a prefill replica only computes prompts for the others
ReplicaState = Literal["starting", "ready", "updating", "draining", "failed"]


class CheckStatus(BaseModel):
    name: str  # of a part that the rank tried at start-up
    fault: str | None = None
    replacement: str | None = None  # what runs in place of a part with a fault


class RankStatus(BaseModel):
    pid: int
    device: str
    kv_heads: int
    node: str | None = None
    gpu: int | None = None  # the device that Ray reserved for it on that node
    stage: int = 0  # of the pipeline
    layers: int | None = None  # of that stage, if there are several
    checks: list[CheckStatus] = []


class ReplicaStatus(BaseModel):
    id: str
    model: str | None = None
    role: Role = "decode"
    state: ReplicaState
    reason: str | None = None  # why it is not ready
    total_blocks: int = 0
    free_blocks: int = 0
    booked_blocks: int = 0
    running: int = 0
    waiting: int = 0
    queued_blocks: int = 0  # still needed by prompts that are waiting or in prefill
    host_blocks: int = 0
    used_host_blocks: int = 0
    disk_bytes: int = 0
    # Counters since the replica started
    served: int = 0
    steps: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    failed_drafts: int = 0
    encoded_images: int = 0
    host_tokens: int = 0
    disk_tokens: int = 0
    damaged_pages: int = 0
    fetched_tokens: int = 0
    fetched_bytes: int = 0
    fetch_seconds: float = 0.0
    failed_fetches: int = 0
    sent_bytes: int = 0
    warmed_bytes: int = 0
    handovers: int = 0
    adapters: list[str] = []  # those that it holds now
    # How it computes
    fingerprint: str | None = None  # as in `system_fingerprint`
    kernels: str | None = None
    repeatable: bool | None = None  # whether the same request gives the same bits
    ranks: list[RankStatus] = []


class RouterStatus(BaseModel):
    pid: int | None  # None while it is down
    policy: str
    bookings: int = 0
    moves: int = 0  # of requests, off overloaded replicas


class ClusterStatus(BaseModel):
    model: str
    router: RouterStatus
    replicas: list[ReplicaStatus]
    queued: int = 0  # requests that wait at this gateway for a replica
    max_model_len: int | None = None
    last_death: str | None = None  # which replica was last lost, and why
    pending: str | None = None  # why a wanted replica has not started
    tool_format: str | None = None  # how calls are read, or why they cannot be
    reasoning_format: str | None = None
    adapters: list[str] = []
    weights: str | None = None  # their folder or Hub name, once they have been updated
    names: list[str] = []  # that a call may give
    tasks: list[str] = []  # of "complete", "chat", "images", "embed" and "rerank"
    state: Literal["starting", "ready", "idle", "failed"] | None = None
    error: str | None = None  # why it failed to load
    # With `models` in the config, each one's own status. The fields above are then the first
    # one's, but `replicas` and `queued` cover them all.
    models: list["ClusterStatus"] = []
