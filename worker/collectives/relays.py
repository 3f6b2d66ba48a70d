"""Takes tensors from each stage of a pipeline to the next, and from the last to the first.

A rank is joined to the ranks that have its place in the stages before and after its own.
"""

import queue
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from shoal.worker.collectives.distributed import DistributedCollective
from shoal.worker.collectives.interface import RankLost
from shoal.worker.collectives.links import Link
from shoal.worker.collectives.tcp_links import TcpListener, connect_to_leader


class Relay(ABC):
    """Each rank hands its `address` to the next, which `join`s while this one `accept`s."""

    address: str
    room: int  # the steps that the first stage may send before it has to take one back

    @abstractmethod
    def accept(self, peer: int, check: Callable[[], None]) -> None: ...

    @abstractmethod
    def join(self, address: str, peer: int) -> None: ...

    @abstractmethod
    def send(self, x: Tensor) -> None:
        """`x` is contiguous, and may be overwritten afterwards."""

    @abstractmethod
    def receive(self, x: Tensor) -> None:
        """Fill it."""

    @abstractmethod
    def set_timeout(self, seconds: float) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Raise `RankLost` if a neighbour is gone. This and `close` are safe from any thread."""

    @abstractmethod
    def close(self) -> None: ...


class SocketRelay(Relay):
    """Between CPUs. A thread sends what the socket has no room for, so that no stage waits."""

    room = sys.maxsize  # the engine bounds the steps in flight, and so that thread's queue

    def __init__(self, host: str, timeout_s: float) -> None:
        self._listener, self._timeout_s = TcpListener(host), timeout_s
        self.address = self._listener.address
        self._links: list[Link] = []
        self._unsent: queue.Queue[bytes | None] = queue.Queue()

    def accept(self, peer: int, check: Callable[[], None]) -> None:
        [link] = self._listener.accept(2, self._timeout_s, check)
        self._after = self._keep(link, peer)
        threading.Thread(target=self._send_rest, name="shoal-relay", daemon=True).start()

    def join(self, address: str, peer: int) -> None:
        self._before = self._keep(connect_to_leader(address, 1, self._timeout_s)[0], peer)

    def send(self, x: Tensor) -> None:
        rest = _bytes_of(x)
        if not self._unsent.unfinished_tasks:
            rest = rest[self._after.write_some(rest) :]
        if rest:
            self._unsent.put(rest.tobytes())

    def receive(self, x: Tensor) -> None:
        self._before.read_into(_bytes_of(x), self._timeout_s)

    def set_timeout(self, seconds: float) -> None:
        self._timeout_s = seconds

    def check(self) -> None:
        for link in self._links:
            link.check()

    def close(self) -> None:
        self._listener.close()
        self._unsent.put(None)
        for link in self._links:
            link.hang_up()

    def _keep(self, link: Link, peer: int) -> Link:
        link.peer = peer
        self._links.append(link)
        weakref.finalize(self, link.close)  # another thread may be using it at `close`
        return link

    def _send_rest(self) -> None:
        with suppress(RankLost):
            while (rest := self._unsent.get()) is not None:
                self._after.write(rest, self._timeout_s)
                self._unsent.task_done()
        self.close()


class NcclRelay(Relay):
    """Between GPUs. Each hop is a group of two, whose broadcasts join the rank's stream.

    A send holds up that stream until the next stage receives. If every stage were sending, none
    would, so the first one takes a step back before the others are all full.
    """

    def __init__(self, host: str, timeout_s: float, device: torch.device, stages: int) -> None:
        self._after = DistributedCollective.create(2, timeout_s, host=host, device=device)
        self.address, self.room = self._after.address, stages - 1
        self._hops, self._device = [self._after], device

    def accept(self, peer: int, check: Callable[[], None]) -> None:
        self._after.accept(check)
        self._after.links[0].peer = peer
        self._after.connect()

    def join(self, address: str, peer: int) -> None:
        timeout_s = self._after.timeout_s
        self._before = DistributedCollective.join(address, 1, 2, timeout_s, device=self._device)
        self._hops.append(self._before)
        self._before.links[0].peer = peer
        self._before.connect()

    def send(self, x: Tensor) -> None:
        self._after.broadcast(x)

    def receive(self, x: Tensor) -> None:
        self._before.broadcast(x)

    def set_timeout(self, seconds: float) -> None:
        for hop in self._hops:
            hop.timeout_s = seconds

    def check(self) -> None:
        for hop in self._hops:
            hop.check()

    def close(self) -> None:
        for hop in self._hops:
            hop.close()


def _bytes_of(x: Tensor) -> memoryview:
    return x.view(-1).view(torch.uint8).numpy().data
