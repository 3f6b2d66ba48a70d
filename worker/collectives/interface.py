"""The exchanges between the ranks of one replica."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from shoal.engine.errors import Unavailable


class RankLost(Unavailable):
    """Another rank died, or did not answer in time. The group cannot be used again."""


class MessageLink(Protocol):
    peer: int

    def send(self, message: bytes, timeout_s: float) -> None: ...

    def receive(self, timeout_s: float | None = None) -> bytes: ...


class Collective(ABC):
    """Every rank makes the same calls in the same order. A wait that cannot end is `RankLost`."""

    rank: int
    size: int
    stage = 0  # of the pipeline, if these are the ranks of one
    timeout_s: float  # of one wait; it may be changed at any time
    links: Sequence[MessageLink] = ()  # rank 0's to each other rank in turn, or theirs to rank 0
    exact = True  # whether the answer must not depend on the number of ranks

    @abstractmethod
    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over ranks, possibly in place. Every rank gets the same bits."""

    @abstractmethod
    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        """Join each rank's [rows, widths[rank]] on rank 0. The others get None."""

    @abstractmethod
    def all_gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """The same, on every rank."""

    @abstractmethod
    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite `x` with rank 0's."""

    @abstractmethod
    def send_message(self, message: bytes) -> None:
        """On rank 0, send a message of any size to every other rank."""

    @abstractmethod
    def receive_message(self) -> bytes:
        """Sleep until rank 0's next message, however long it takes, or until rank 0 is gone."""

    @abstractmethod
    def close(self) -> None: ...


class Solo(Collective):
    """A group of one."""

    rank, size = 0, 1

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return x

    def all_gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        return x

    def send_message(self, message: bytes) -> None:
        pass

    def receive_message(self) -> bytes:
        raise RankLost("a group of one has no other rank to hear from")

    def close(self) -> None:
        pass
