"""Copies of adapters, by digest, since a trainer goes on to overwrite or remove its folder."""

import logging
import os
import secrets
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from shoal.worker.adapters.config import CONFIG
from shoal.worker.adapters.sources import weights_file
from shoal.worker.loading.scratch import Scratch

logger = logging.getLogger("shoal")

MOST_BYTES = 2 << 30
_LEAST_BYTES = 256 << 10  # that a copy counts for, which bounds their number too
_SWEEPS = 16  # for each time that the room fills


class AdapterCopies:
    """Processes may share a `folder`. The least recently used go first, and readers check them."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._scratch: Scratch | None = None  # in place of a folder, once one is needed
        self._one_writer = threading.Lock()
        self._unswept = MOST_BYTES

    def find(self, digest: str) -> Path | None:
        if self._folder is not None:
            with suppress(OSError):
                os.utime(place := self._folder / digest)
                return place
        return None

    def keep(self, digest: str, original: Path) -> None:
        try:
            with self._one_writer:
                if self._folder is None:
                    self._scratch = Scratch()
                    self._folder = self._scratch.path / "adapters"
                self._copy(original, self._folder / digest)
        except OSError as error:
            logger.warning("an adapter could not be copied, so keep its files: %s", error)

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.remove()

    def _copy(self, original: Path, place: Path) -> None:
        place.parent.mkdir(0o700, exist_ok=True)
        room = min(MOST_BYTES, shutil.disk_usage(place.parent).total // 10)
        weights = weights_file(original)
        if (size := max(weights.stat().st_size, _LEAST_BYTES)) > room:
            return
        self._unswept += size
        if self._unswept >= room // _SWEEPS:
            self._unswept = 0
            _sweep(place.parent, room - size)
        place.mkdir(exist_ok=True)
        for path in (original / CONFIG, weights):
            draft = place / secrets.token_hex(8)
            try:
                shutil.copyfile(path, draft).replace(place / path.name)
            finally:
                draft.unlink(missing_ok=True)


def _sweep(folder: Path, room: int) -> None:
    found = []
    for place in folder.iterdir():
        with suppress(OSError):  # another process is writing or removing it
            size = sum(path.stat().st_size for path in place.iterdir())
            found.append((place.stat().st_mtime_ns, size, place))
    for _, size, place in sorted(found, reverse=True):
        if (room := room - max(size, _LEAST_BYTES)) < 0:
            shutil.rmtree(place, ignore_errors=True)
