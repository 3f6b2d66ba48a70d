"""Where a request has been, and when. Times are on `time.monotonic`'s clock."""

from dataclasses import dataclass
from typing import Literal

Ending = Literal[
    "finished",
    "dropped",  # it was cancelled, or failed
    "lost",  # with its replica
    "drained",
    "rebalanced",
    "parked",  # its reader was slow
    "isolated",  # its replica was emptied for a suspect
]


@dataclass(slots=True, eq=False)
class Stay:
    """One request on one replica."""

    request_id: str
    replica_id: str
    queued_at: float  # at the gateway; for a hand-over, when its KV began to be copied
    routing_at: float  # when the choice of its replica began
    sent_at: float
    source_id: str | None = None  # the replica that was asked for its KV
    is_prefilled: bool = False  # whether that is a prefill replica, which was to compute it
    fetched_at: float | None = None
    fetched_tokens: int = 0
    first_output_at: float | None = None
    queued_s: float | None = None  # on the replica, from after any fetch to its first step
    tokens: int = 0
    ended_at: float | None = None
    ending: Ending | None = None
