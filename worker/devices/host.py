"""The memory and cores that this process may really use."""

import ctypes
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from shoal.engine.errors import SetupError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_MEMORY_FILES = (  # of cgroup v2 and v1: the limit, the usage, the prefix of totals in memory.stat
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def host_memory() -> tuple[int, int]:
    """Total and available bytes, within every enclosing cgroup. The page cache counts as free."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version's file, or no limit
                limit = int((folder / limit_file).read_text())
                total, available = min(total, limit), min(available, limit)
                used = int((folder / usage_file).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used -= sum(int(stat.get(f"{prefix}{n}active_file", 0)) for n in ("", "in"))
                available = min(available, max(limit - used, 0))
    if sys.platform == "linux":  # a pool counts against `ulimit` as soon as it is mapped
        mapped = psutil.Process().memory_info()
        for kind, used in ((resource.RLIMIT_AS, mapped.vms), (resource.RLIMIT_DATA, mapped.data)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                available = min(available, max(limit - used, 0))
    return total, available


def host_cores() -> int:
    """Physical cores, within the affinity mask and every enclosing cgroup's quota."""
    cores = psutil.cpu_count() or 1
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
    if (psutil.cpu_count() or 1) > 4:  # a few virtual cores seldom share their arithmetic units
        cores = min(cores, psutil.cpu_count(logical=False) or cores)
    for folder in _cgroup_folders("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    cores = min(cores, max(quota // period, 1))
    return cores


def threads_per_rank(ranks_on_host: int) -> int:
    text = os.environ.get("SHOAL_THREADS")
    if not text:
        return max(host_cores() // ranks_on_host, 1)
    if not text.isdecimal() or int(text) < 1:
        raise SetupError(f"SHOAL_THREADS is {text!r}, and must be a positive whole number")
    return int(text)


def return_freed_memory(*, from_now_on: bool) -> None:
    """glibc keeps freed blocks of up to 32 MiB, and a run of logits leaves several unusable.

    Returning each at once costs page faults, so that is only for when memory is tight.
    """
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        if from_now_on:
            libc.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    with suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / part for part in (own, *own.parents))
