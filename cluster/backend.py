"""What the HTTP and gRPC fronts need from the rest of the gateway."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from shoal.cluster.catalog import Edition
from shoal.cluster.history import Stay
from shoal.cluster.status import ClusterStatus
from shoal.engine.inputs import Adapter
from shoal.engine.messages import Delta, Request
from shoal.worker.loading.fingerprint import Fingerprint


class Stream(Protocol):
    """The output of the requests that one call submitted. Moves between replicas are invisible."""

    @property
    def moves(self) -> int:
        """How often a request of this stream has lost its replica."""

    @property
    def history(self) -> Sequence[Stay]:
        """Of all of its requests, in the order sent. After very many moves, the first are gone."""

    @property
    def fingerprint(self) -> Fingerprint | None:
        """Of the replica that runs it. A move may change the numerics, and never the model."""

    def __aiter__(self) -> "Stream": ...

    async def __anext__(self) -> list[Delta]:
        """All that has arrived since the last read, under the ids that were submitted.

        Ends once every choice of every request has finished. A failure of any one raises its
        `ShoalError`, and cancels the others.
        """

    def close(self) -> None:
        """Cancel whatever still runs. Every reader calls it, however the read ends."""


class Changes(Protocol):
    """What an operator can change while the model is served. Each returns once it is done."""

    @property
    def adapters(self) -> Mapping[str, Adapter]: ...

    async def load_adapter(self, name: str, source: str) -> Adapter: ...

    async def unload_adapter(self, name: str) -> None: ...

    async def update_weights(self, source: str) -> Edition: ...


class Backend(Protocol):
    @property
    def changes(self) -> Changes: ...

    async def submit(
        self,
        requests: Sequence[Request],
        deadline: float | None = None,
        begun_by: Fingerprint | None = None,
    ) -> Stream:
        """Queue all of the requests or none, and return once replicas have validated them.

        Each request carries its seed. `deadline` is on `time.monotonic`'s clock. `begun_by` is
        the fingerprint of what a resuming client has. Raises a `ShoalError`. If the caller is
        cancelled meanwhile, so are the requests.
        """

    @property
    def healthy(self) -> bool:
        """True from the end of the first load until draining, also at zero replicas."""

    @property
    def max_model_len(self) -> int | None:
        """As replicas last reported it."""

    @property
    def queued(self) -> int:
        """Requests that wait here for a replica."""

    async def status(self) -> ClusterStatus: ...

    async def drain_replica(self, replica_id: str) -> None:
        """Move a replica's streams away and replace it. Raises `NotFound`."""
