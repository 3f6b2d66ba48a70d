"""Temporary folders that may be large, and so must not pile up when processes are killed."""

import fcntl
import os
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

_PREFIX = "shoal-scratch-"
_UNLOCKED_S = 60  # a folder that is newer may be about to get its lock


class Scratch:
    """The folder goes when nothing refers to this, or else when the next one is made."""

    def __init__(self) -> None:
        for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError):  # it is in use
                found = other.lstat()
                if found.st_uid == os.getuid() and time.time() - found.st_mtime > _UNLOCKED_S:
                    _remove(other, _lock(other))
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self.remove = weakref.finalize(self, _remove, self.path, _lock(self.path))


def _lock(folder: Path) -> int:
    descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, lock: int) -> None:
    os.close(lock)
    shutil.rmtree(folder, ignore_errors=True)
