"""Followers as threads, which start at once and share the test's patches and the GPUs' logs."""

import threading
from contextlib import contextmanager

import pytest

from shoal.worker.ranks.launch import run_follower
from shoal.worker.ranks.rank import Rank
from shoal.worker.ranks.spec import Placement


@contextmanager
def follower_threads(gpus):
    """A `Launcher` that puts one rank on each of `gpus`."""
    launcher, lock = _Launcher(gpus), threading.Lock()
    with pytest.MonkeyPatch.context() as patch:
        # To build stock modules, accelerate patches `nn.Module` for every thread.
        for name in "__init__", "load":
            patch.setattr(Rank, name, _holding(lock, getattr(Rank, name)))
        try:
            yield launcher
        finally:
            for thread in launcher.threads:
                thread.join(60)


def _holding(lock, method):
    def locked(*args, **kwargs):
        with lock:
            return method(*args, **kwargs)

    return locked


class _Launcher:
    def __init__(self, gpus):
        self._gpus, self.threads, self._failure = gpus, [], None

    def place(self, size):
        return [Placement(gpu=index) for index in self._gpus[:size]]

    def start(self, specs):
        for spec in specs:
            self.threads.append(threading.Thread(target=self._follow, args=[spec], daemon=True))
            self.threads[-1].start()

    def failure(self):
        return self._failure

    def close(self):
        """A thread cannot be killed. Each ends when the leader hangs up."""

    def _follow(self, spec):
        try:
            run_follower(spec)
        except Exception as error:
            self._failure = f"rank {spec.rank} ended: {error!r}"
