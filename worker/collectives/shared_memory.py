"""The collective of CPU ranks on one host."""

from collections.abc import Callable

from shoal.worker.collectives.interface import Collective


class SharedMemoryCollective(Collective):
    """Rank 0 calls `create`, sends `address` to the others and calls `accept`; they `join`."""

    address: str
    timeout_s: float

    @staticmethod
    def available() -> bool:
        return False

    @classmethod
    def create(cls, size: int, timeout_s: float) -> "SharedMemoryCollective":
        raise NotImplementedError

    def accept(self, check: Callable[[], object] = lambda: None) -> None:
        raise NotImplementedError

    @classmethod
    def join(cls, address: str, rank: int, size: int, timeout_s: float) -> "SharedMemoryCollective":
        raise NotImplementedError
