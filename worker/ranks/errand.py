"""Work on a thread of its own, which its caller can watch, and leave behind if it never ends."""

import ctypes
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from types import FrameType

_PATIENCE_S = 5.0


class Errand:
    """`select` finds it readable once the work has ended."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.result: object = None
        self.error: BaseException | None = None
        self._clock: int | None = None
        self._cpu_s = 0.0
        self._is_working = True
        self._ended, ending = socket.socketpair()
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._run, work, ending), name="shoal-start"
        )
        self._thread.daemon = True
        self._thread.start()

    def fileno(self) -> int:
        return self._ended.fileno()

    def place(self) -> str:
        """Where the work is now. A wait in Python's own modules is put down to its caller."""
        if (frame := sys._current_frames().get(self._thread.ident or 0)) is None:
            return "done"
        while frame.f_back and _is_standard(frame):
            frame = frame.f_back
        file = Path(frame.f_code.co_filename).name
        return f"in {frame.f_code.co_name} at {file}:{frame.f_lineno}"

    def has_advanced(self) -> bool:
        """Since the last call. Each page from a slow disk costs some CPU time; a stuck one none."""
        if self._clock is None:
            return True
        before = self._cpu_s
        with suppress(OSError):  # the thread has ended
            self._cpu_s = time.clock_gettime(self._clock)
        return self._cpu_s > before

    def wait_briefly(self) -> None:
        self._thread.join(_PATIENCE_S)

    def interrupt(self, while_advancing: bool) -> None:
        """End the work at its next line of Python, as Ctrl-C would on the main thread.

        It gets time to reach one, as a thread that is still inside torch can crash Python's exit.
        """
        if self._is_working:
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
        self._thread.join(_PATIENCE_S)
        while while_advancing and self._thread.is_alive() and self.has_advanced():
            self._thread.join(_PATIENCE_S)

    def close(self) -> None:
        self._ended.close()

    def _run(self, work: Callable[[], object], ending: socket.socket) -> None:
        if sys.platform == "linux":
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        with ending:
            try:
                self.result = work()
            except BaseException as error:
                self.error = error
            self._is_working = False


def _is_standard(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
