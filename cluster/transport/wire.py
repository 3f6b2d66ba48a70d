"""What a gateway and a replica say to each other over their channel.

Each attempt to run a request has an id of its own, which is never used again. A gateway drops
output whose id it has given up, so a stale or thawed replica cannot repeat a token.
"""

import json
from typing import Any, Literal, Self

import msgspec

from shoal.cluster.catalog import Edition
from shoal.cluster.status import ReplicaState
from shoal.cluster.transport.connections import Endpoint
from shoal.engine.errors import InvalidRequest
from shoal.engine.inputs import BlockHash
from shoal.engine.messages import EngineStats, Event, Request
from shoal.engine.options.model import Options

# Options travel as JSON, since a client's schema may hold integers that MessagePack cannot.
_pack = msgspec.msgpack.Encoder(enc_hook=Options.to_json).encode
_unpack = msgspec.msgpack.Decoder(
    Request, dec_hook=lambda _, text: Options.parse(json.loads(text))
).decode


# A patient replica gives up only the streams that lose nothing by moving. A hurried one, all.
Departure = Literal["patient", "hurried"]


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class FetchOrder(_Message):
    """Where a request's KV can be had. `Fetched` answers it, whatever comes of the transfer."""

    prefixes: list[list[BlockHash]]
    source: Endpoint | None  # a replica that has some of it
    prefiller: Endpoint | None = None  # one that is to compute the first, and fetches for that


class Submit(_Message):
    attempt_id: str
    packed: bytes  # read apart from the message, so that a fault in it fails one request alone
    fetch: FetchOrder | None = None

    @classmethod
    def of(cls, request: Request, fetch: FetchOrder | None = None) -> Self:
        return cls(request.id, _pack(request), fetch)

    def request(self) -> Request:
        try:
            return _unpack(self.packed)
        except msgspec.ValidationError as error:
            raise InvalidRequest(str(error)) from None


class Prefetch(_Message):
    """Asks for the KV of a stream that still runs elsewhere, and is about to come."""

    attempt_id: str
    fetch: FetchOrder


class Warm(_Message):
    """Tells a new replica whose hottest prefixes it may copy."""

    sources: list[Endpoint]


class LetGo(_Message):
    """The gateway has no more need of a draining replica, or of its KV."""


class Cancel(_Message):
    attempt_id: str


class Probe(_Message):
    """Asks for a `Snapshot` now."""


class Retire(_Message):
    """Asks the replica to hand back its requests and exit, so that Serve replaces it."""

    replace_first: bool = False  # if there is room; it then serves on until it is asked again


class Examine(_Message):
    """Asks whether an adapter, or with no name new weights, would do. A `Verdict` answers."""

    question: int
    source: str
    adapter_name: str | None = None


class Update(_Message):
    """Asks the replica to take no new streams, and then other weights."""

    edition: Edition
    version: int  # of the catalog that wants them


class Release(_Message):
    """The gateway has no more need of an updating replica's old weights."""


class Verdict(_Message):
    question: int
    source: str = ""  # which names a commit
    digest: str = ""
    fault: str | None = None


class Accepted(_Message):
    """The request is valid and queued. A refusal is a `Failure` in an `Output`."""

    attempt_id: str


class Fetched(_Message):
    attempt_id: str
    tokens: int


class Output(_Message):
    """All that one step produced for one gateway."""

    events: list[Event]


class Snapshot(_Message):
    """The replica's state. It comes at least twice a second, so it is the heartbeat too."""

    state: ReplicaState
    reason: str | None = None
    stats: EngineStats = EngineStats(total_blocks=0, free_blocks=0, running=0, waiting=0)
    max_model_len: int | None = None
    details: dict[str, Any] = {}  # the fields of `ReplicaStatus` that only an update changes
    pages_key: str | None = None  # replicas whose keys are equal can use each other's KV
    departure: Departure | None = None  # None also if it drains for a fault: it then leaves at once
    answers_probe: bool = False
    is_loading: bool = False  # new weights, as every gateway has released the old
    catalog_key: str | None = None  # of the deployment that it belongs to
    # The version of an `Update` that it could not make, and why.
    refused: tuple[int, str] | None = None


class Leaving(_Message):
    """The last message. The gateway resumes the unfinished requests elsewhere."""

    fault: str | None  # None after a drain
    will_recur: bool = False  # in every replacement, so that waiting for one is of no use


Change = Examine | Update | Release
ToReplica = Submit | Prefetch | Warm | LetGo | Cancel | Probe | Retire | Change
ToGateway = Accepted | Fetched | Output | Snapshot | Verdict | Leaving


def prefill_id(attempt_id: str) -> str:
    """Under which a prefill replica runs an attempt's prompt, and the router books that."""
    return f"{attempt_id}-prefill"


def heartbeat_s(stall_timeout_s: float) -> float:
    return min(0.5, stall_timeout_s / 4)
