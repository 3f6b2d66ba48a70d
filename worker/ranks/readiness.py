"""Tells a probe outside the process that a rank has loaded, where there is no port to ask."""

import fcntl
import os
from typing import IO


def announce_loaded() -> IO[bytes] | None:
    """Share a lock on `_SHOAL_LOADED_FILE` until the result is closed, or the process dies."""
    if not (path := os.environ.get("_SHOAL_LOADED_FILE")):
        return None
    file = open(path, "ab")  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_SH)
    return file
