"""Tells the operator what requests carry that Shoal passes over."""

import logging
import threading

from shoal.engine.parsing import Tolerance

logger = logging.getLogger(__name__)

MAX_NAMES = 256
_NAME_CHARS = 64


class IgnoredNames:
    """Logs each name once. Clients choose the names, so only so many are kept."""

    def __init__(self, *, ignores_unknown: bool) -> None:
        self.tolerance = Tolerance(ignores_unknown, self._note)
        self._logged: set[tuple[str, str]] = set()
        self._lock = threading.Lock()  # large requests are read on threads

    def _note(self, kind: str, name: str) -> None:
        key = kind, name[:_NAME_CHARS]
        with self._lock:
            if key in self._logged or len(self._logged) >= MAX_NAMES:
                return
            self._logged.add(key)
            is_last = len(self._logged) == MAX_NAMES
        logger.warning("ignoring the %s %a in requests", *key)
        if is_last:
            logger.warning("%d ignored names have been logged, and no more will be", MAX_NAMES)
