"""Keeps torch's threads asleep while the CPU kernels' own are at work.

After each parallel operation OpenMP's threads spin for milliseconds, on the cores that the next
matrix product needs. `torch.set_num_threads` is process-wide and slow, so this asks the OpenMP
runtime that torch has loaded, whose setting is per thread.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_set_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    _set_threads(1)
    try:
        yield
    finally:
        _set_threads(before)
