"""What each GPU has been asked to do, and what it has yet to finish."""

import sys
import threading
from collections import deque
from pathlib import Path
from typing import NamedTuple

import torch

GIB = 1 << 30
_NOT_CALLERS = (str(Path(__file__).parent), "/site-packages/torch/", "/triton/runtime/")

faults = []  # so that a test fails even if the product swallows the exception


class Fault(RuntimeError):
    """Something that a real GPU would refuse, or would get wrong without a word."""

    def __init__(self, message):
        super().__init__(f"{message}, at {call_site()}")
        faults.append(self)


class Launch(NamedTuple):
    name: str


class Wait(NamedTuple):
    reason: str
    site: str
    stalls: bool  # nothing is queued behind what it waits for, so the GPU goes idle


class _Thread(threading.local):
    index = 0  # as in CUDA, every thread starts on GPU 0
    graph = None  # the one that it is capturing


thread = _Thread()


class Gpu:
    def __init__(self, index):
        self.device = torch.device("cuda", index)
        self.position = 0  # launches so far
        self.binaries = []  # what Triton would have compiled
        self._copies = deque()
        self._lock = threading.Lock()
        self.reset()

    def reset(self):
        self.log = []
        self._copies.clear()
        self.has_context = False  # a real one takes memory, on a GPU that may be somebody else's
        self.error = None  # once set, every launch and wait raises it
        self.is_in_spoilt_capture = False  # torch's allocator is, until it is told to leave
        self.total_bytes, self.peak_bytes = 80 * GIB, GIB

    def launch(self, name):
        if self.error:
            raise self.error
        self.position += 1
        self.log.append(Launch(name))

    def launch_copy(self, name, finish):
        """`finish` is called at the last moment at which the copy could really happen."""
        self.launch(name)
        with self._lock:
            self._copies.append((self.position, finish))

    def wait(self, reason, position=None):
        """Block the host until the GPU has reached `position`, or else has done everything."""
        if thread.graph:
            self.is_in_spoilt_capture = True
            raise Fault(f"{reason} waits for the GPU during a capture")
        if self.error:
            raise self.error
        position = self.position if position is None else position
        self.log.append(Wait(reason, call_site(), stalls=position == self.position))
        self.reach(position)

    def reach(self, position):
        with self._lock:
            while self._copies and self._copies[0][0] <= position:
                self._copies.popleft()[1]()


GPUS = [Gpu(index) for index in range(4)]


def gpu_of(device=None):
    """The GPU of an index, a name or a `torch.device`. Without an index, this thread's."""
    index = device if isinstance(device, int | None) else torch.device(device).index
    return GPUS[thread.index if index is None else index]


def reset():
    faults.clear()
    thread.index = 0
    for gpu in GPUS:
        gpu.reset()


def call_site():
    frame = sys._getframe()
    while frame.f_back and any(part in frame.f_code.co_filename for part in _NOT_CALLERS):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"
