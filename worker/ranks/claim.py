"""How replicas of one model on one host learn what the others hold."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil


class Claim:
    """Marks a process as a rank of one model, so that its replicas can tell what it holds.

    They add that back to the free memory before they divide it, and so get equal shares in
    whatever order they start. The mark is a named descriptor, which ends with the process.
    """

    def __init__(self, key: str) -> None:
        self._name = f"shoal-rank-{key}-"
        self._descriptor: int | None = None
        if sys.platform == "linux":
            self._descriptor = os.memfd_create(f"{self._name}{_private_bytes(os.getpid())}")

    def held_by_all(self) -> int:
        held = {}
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):  # another user's, or gone
                for link in Path(f"/proc/{pid}/fd").iterdir():
                    with suppress(FileNotFoundError):
                        if baseline := os.readlink(link).partition(self._name)[2]:
                            held[pid] = max(_private_bytes(pid) - int(baseline.split()[0]), 0)
        return sum(held.values())

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _private_bytes(pid: int) -> int:
    memory = psutil.Process(pid).memory_info()
    return int(memory.rss - memory.shared)
