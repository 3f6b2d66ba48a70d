"""Sizes models in a child, for a process that should hold no torch.

The child forks for each model, so that one whose config hangs or crashes harms no other.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from shoal.engine.cache.memory_plan import Memory
from shoal.engine.cache.memory_shares import MemoryNeed
from shoal.engine.settings import EngineSettings

_ONE_MODEL_S = 45
_AT_ONCE = 8
_GPU = -1
_NO_ANSWER = f"reading its config crashed, or took more than {_ONE_MODEL_S} s"

Sizing = MemoryNeed | str  # or why a model could not be sized


class _Finding(msgspec.Struct):
    index: int
    sizing: Sizing = _NO_ANSWER
    gpu: Memory | None = None


class Survey:
    """Starts at once, since importing torch is most of its time. It answers one `ask`."""

    def __init__(self) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def ask(
        self, models: Sequence[EngineSettings], *, with_gpu: bool = False
    ) -> tuple[list[Sizing], Memory | None]:
        """Each model's need, and with `with_gpu` the memory of this machine's smallest GPU."""
        order = msgspec.json.encode(([model.model_dump_json() for model in models], with_gpu))
        lines = self._child.communicate(order)[0].splitlines()
        found = {each.index: each for each in map(msgspec.json.Decoder(_Finding).decode, lines)}
        sizings = [found.get(index, _Finding(index)).sizing for index in range(len(models))]
        return sizings, found.get(_GPU, _Finding(_GPU)).gpu

    def close(self) -> None:
        self._child.kill()
        self._child.wait()


def _answer() -> None:
    import torch

    from shoal.worker.needs import sizing_of

    def size(index: int, settings: str) -> _Finding:
        return _Finding(index, sizing_of(EngineSettings.model_validate_json(settings)))

    def look_at_gpus() -> _Finding:
        free, total = zip(
            *map(torch.cuda.mem_get_info, range(torch.cuda.device_count())), strict=True
        )
        return _Finding(_GPU, gpu=Memory(min(total), min(free)))

    def report(job: Callable[[], _Finding]) -> None:
        signal.alarm(_ONE_MODEL_S)
        os.write(answers, msgspec.json.encode(job()) + b"\n")

    answers = os.dup(1)
    os.dup2(2, 1)  # a checkpoint's own code may print
    models, with_gpu = msgspec.json.decode(sys.stdin.buffer.read())
    jobs = [partial(size, *entry) for entry in enumerate(models)] + [look_at_gpus] * with_gpu
    fork = multiprocessing.get_context("fork").Process
    for start in range(0, len(jobs), _AT_ONCE):
        children = [fork(target=report, args=[job]) for job in jobs[start : start + _AT_ONCE]]
        for child in children:
            child.start()
        for child in children:
            child.join()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _answer()
