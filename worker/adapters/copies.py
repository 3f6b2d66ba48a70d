"""Copies of adapters, by digest, since a trainer goes on to overwrite or remove its folder."""

import logging
import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from shoal.worker.adapters.config import CONFIG
from shoal.worker.adapters.sources import weights_file

logger = logging.getLogger("shoal")

MOST_BYTES = 2 << 30
_LEAST_BYTES = 256 << 10  # that a copy counts for, which bounds their number too
_SWEEPS = 16  # for each time that the room fills


class AdapterCopies:
    """Processes may share a `folder`. The least recently used go first, and readers check them."""

    def __init__(self, folder: Path | None = None) -> None:
        self._is_private = folder is None
        self._folder = folder or Path(
            tempfile.gettempdir(), f"shoal-adapters-{secrets.token_hex(8)}"
        )
        self._unswept = MOST_BYTES

    def find(self, digest: str) -> Path | None:
        with suppress(OSError):
            os.utime(place := self._folder / digest)
            return place
        return None

    def keep(self, digest: str, original: Path) -> None:
        place, weights = self._folder / digest, weights_file(original)
        try:
            self._folder.mkdir(0o700, exist_ok=True)
            room = min(MOST_BYTES, shutil.disk_usage(self._folder).total // 10)
            if (size := max(weights.stat().st_size, _LEAST_BYTES)) > room:
                return
            self._unswept += size
            if self._unswept >= room // _SWEEPS:
                self._sweep(room - size)
            place.mkdir(exist_ok=True)
            for path in (original / CONFIG, weights):
                shutil.copyfile(path, draft := place / secrets.token_hex(8))
                draft.replace(place / path.name)
        except OSError as error:
            logger.warning("an adapter could not be copied, so keep its files: %s", error)
            shutil.rmtree(place, ignore_errors=True)

    def close(self) -> None:
        if self._is_private:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _sweep(self, room: int) -> None:
        self._unswept, found = 0, []
        for place in self._folder.iterdir():
            with suppress(OSError):  # another process is writing or removing it
                size = sum(path.stat().st_size for path in place.iterdir())
                found.append((place.stat().st_mtime_ns, size, place))
        for _, size, place in sorted(found, reverse=True):
            if (room := room - max(size, _LEAST_BYTES)) < 0:
                shutil.rmtree(place, ignore_errors=True)
