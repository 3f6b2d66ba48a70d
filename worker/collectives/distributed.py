"""Collectives over torch.distributed: NCCL between GPUs, and gloo between CPUs on any hosts."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.worker.collectives.interface import Collective, RankLost
from shoal.worker.collectives.links import Link
from shoal.worker.collectives.symmetric_memory import OneShotSum
from shoal.worker.collectives.tcp_links import TcpListener, connect_to_leader, listen
from shoal.worker.collectives.torch_backends import Store, TorchBackend, mark_queue, open_store

CPU = torch.device("cpu")
WATCH_INTERVAL_S = 0.5
ABORT_WAIT_S = 5.0


class DistributedCollective(Collective):
    """Rank 0 calls `create`, hands `address` to the others, then calls `accept`; they `join`.

    That links them, for messages. For tensors, all then `connect`.

    Every listener is bound to the address by which its rank reaches rank 0, so a group made on
    127.0.0.1 keeps to loopback. On CPUs, and on GPUs if `deterministic`, sums run in rank order.
    """

    address: str  # on rank 0; it holds the group's secret
    one_shot: OneShotSum | None = None  # for small sums; it is set on every rank, or on none

    def __init__(
        self, rank: int, size: int, timeout_s: float, device: torch.device, deterministic: bool
    ) -> None:
        self.rank, self.size, self.timeout_s = rank, size, timeout_s
        self._device = device
        self.exact = deterministic or device.type == "cpu"
        self._listener: TcpListener | None = None
        self.links: list[Link] = []
        self._backend: TorchBackend | None = None
        self._served_store: Store | None = None
        self._failure: str | None = None
        self._lock = threading.Lock()

    @classmethod
    def create(
        cls,
        size: int,
        timeout_s: float,
        *,
        host: str = "127.0.0.1",
        device: torch.device = CPU,
        deterministic: bool = False,
    ) -> Self:
        self = cls(0, size, timeout_s, device, deterministic)
        self._listener = TcpListener(host)
        self.address = self._listener.address
        return self

    def accept(self, check: Callable[[], None] = lambda: None) -> None:
        """Wait for every other rank. `check` is called often, and may raise to give up."""
        assert self._listener is not None
        with self._guard():
            self._keep(self._listener.accept(self.size, self.timeout_s, check))
            self._host = host = self._listener.host
            listener = listen(host)  # the store's own would be on every interface
            self._store_address = host, (port := listener.getsockname()[1])
            self._served_store = open_store(host, port, self.timeout_s, listener.detach())
            self.send_message(str(port).encode())

    @classmethod
    def join(
        cls,
        address: str,
        rank: int,
        size: int,
        timeout_s: float,
        *,
        device: torch.device = CPU,
        deterministic: bool = False,
    ) -> Self:
        self = cls(rank, size, timeout_s, device, deterministic)
        with self._guard():
            link, self._host, leader_host = connect_to_leader(address, rank, timeout_s)
            self._keep([link])
            self._store_address = leader_host, int(link.receive(timeout_s))
        return self

    def connect(self) -> None:
        """With NCCL this has no time-out, and nothing wakes it."""
        with self._guard():
            store = self.open_store(self.timeout_s)
            backend = TorchBackend(store, self.rank, self.size, self._host, self._device)
        with self._lock:
            if self._failure is not None:
                raise RankLost(self._failure)
            self._backend = backend
        if self._device.type == "cuda":
            threading.Thread(target=self._watch, name="shoal-nccl-watch", daemon=True).start()

    def open_store(self, timeout_s: float) -> Store:
        """A new connection to the place where the ranks leave their addresses."""
        return open_store(*self._store_address, timeout_s)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.one_shot is not None and x.is_cuda and self.one_shot.takes(x):
            with self._guard():
                return self.one_shot(x)
        if not self.exact:
            dense = x.to(self._device).contiguous()
            with self._use_backend() as backend:
                backend.all_reduce(dense, self.timeout_s)
            return dense.to(x.device)
        # A ring starts each element's sum at a rank that depends on where the element lies.
        first, *others = self._all_gather(x)
        total = first.float() if x.dtype in (torch.float16, torch.bfloat16) else first
        for part in others:
            total += part
        return x.copy_(total)

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        own = _padded(x, widths).to(self._device).contiguous()
        parts = own.new_empty((self.size, *own.shape)) if self.rank == 0 else None
        if own.numel():
            with self._use_backend() as backend:
                backend.gather(parts, own, self.timeout_s)
        return None if parts is None else _joined(parts.to(x.device), widths)

    def all_gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return _joined(self._all_gather(_padded(x, widths)), widths)

    def broadcast(self, x: Tensor) -> Tensor:
        dense = x.to(self._device).contiguous()
        with self._use_backend() as backend:
            backend.broadcast(dense, self.timeout_s)
        return x if dense is x else x.copy_(dense)

    def send_message(self, message: bytes) -> None:
        with self._guard():
            for link in self.links:
                link.send(message, self.timeout_s)

    def receive_message(self) -> bytes:
        with self._guard():
            return self.links[0].receive()

    def check(self) -> None:
        """Raise `RankLost` if the group is broken. It never waits, and any thread may call it."""
        with self._guard():
            for link in self.links:
                link.check()
            if (backend := self._backend) is not None and backend.has_failed():
                raise RankLost("NCCL reported an error")

    def close(self) -> None:
        self._end("the group was closed")

    def _keep(self, links: list[Link]) -> None:
        self.links = links
        for link in links:  # `close` only hangs up, as another thread may be using the socket
            weakref.finalize(self, link.close)

    def _all_gather(self, x: Tensor) -> Tensor:
        parts = x.new_empty((self.size, *x.shape), device=self._device)
        if x.numel():
            with self._use_backend() as backend:
                backend.all_gather(parts, x.to(self._device).contiguous(), self.timeout_s)
        return parts.to(x.device)

    def _watch(self) -> None:
        """NCCL's kernels wait for ever, inside CUDA graphs too. End those that cannot finish."""
        with suppress(RankLost), self._guard():
            while True:
                is_done, since = mark_queue(self._device), time.monotonic()
                while True:
                    time.sleep(WATCH_INTERVAL_S)
                    self.check()
                    if is_done():
                        break
                    if time.monotonic() - since > self.timeout_s:
                        raise TimeoutError(f"the GPU's work did not end in {self.timeout_s:g} s")

    @contextmanager
    def _use_backend(self) -> Iterator[TorchBackend]:
        if (backend := self._backend) is None:
            raise RankLost(self._failure or "the ranks have not met yet")
        with self._guard():
            yield backend

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Turn a transport's error into the end of the group."""
        if self._failure is not None:
            raise RankLost(self._failure)
        try:
            yield
        except RankLost as error:
            self._end(str(error))
            raise RankLost(self._failure) from None
        except torch.OutOfMemoryError:
            raise
        except (OSError, RuntimeError) as error:
            detail = str(error).partition("\n")[0]
            self._end(f"rank {self.rank} lost touch with its group: {detail}")
            raise RankLost(self._failure) from error

    def _end(self, reason: str) -> None:
        with self._lock:
            if self._failure is not None:
                return
            self._failure = reason  # before the abort, so that no garbage result passes `check`
            backend, self._backend = self._backend, None
        for link in self.links:
            link.hang_up()
        if self._listener is not None:
            self._listener.close()
        if backend is not None and self._device.type == "cuda":
            # Side by side, as the kernels of each may be queued behind the other's.
            endings = [backend.abort, *([self.one_shot.release] if self.one_shot else [])]
            threads = [threading.Thread(target=ending, daemon=True) for ending in endings]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(ABORT_WAIT_S)
        self._served_store = None


def _padded(x: Tensor, widths: Sequence[int]) -> Tensor:
    missing = max(widths) - x.shape[1]
    return F.pad(x, (0, missing)) if missing else x


def _joined(parts: Tensor, widths: Sequence[int]) -> Tensor:
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
