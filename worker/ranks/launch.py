"""Starts ranks 1 to N-1. Rank 0, the leader, lives in the engine's process."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from shoal.engine.errors import ShoalError
from shoal.worker.ranks.spec import Placement, RankSpec


class Launcher(Protocol):
    def place(self, size: int) -> Sequence[Placement]:
        """Say where each of `size` ranks will run, the caller's process first."""

    def start(self, specs: Sequence[RankSpec]) -> None:
        """Have each follower call `run_follower(spec)`. Does not wait for them."""

    def failure(self) -> str | None:
        """Why a follower has ended, or None while all run. Quick, and safe from any thread."""

    def close(self) -> None:
        """Kill the followers, frozen ones too. May be called twice, or before `start`."""


def run_follower(spec: RankSpec) -> None:
    """Load one rank and run the leader's commands, until the leader closes the group or is lost."""
    from shoal.worker.ranks.follower import follow  # a launcher need not import torch

    follow(spec)


class ChildProcesses:
    """Followers as children of this process. They import nothing of the user's script."""

    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
        self._failure: str | None = None
        self._lock = threading.Lock()

    def place(self, size: int) -> Sequence[Placement]:
        return [Placement(gpu=rank) for rank in range(size)]

    def start(self, specs: Sequence[RankSpec]) -> None:
        for spec in specs:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                process_group=0,  # Ctrl-C is the leader's to handle
            )
            self._children.append(child)
            assert child.stdin is not None
            child.stdin.write(spec.model_dump_json().encode() + b"\n")
            child.stdin.flush()

    def failure(self) -> str | None:
        with self._lock:
            for rank, child in enumerate(self._children, start=1):
                if self._failure is None and (code := child.poll()) is not None:
                    assert child.stdout is not None
                    how = f"killed by signal {-code}" if code < 0 else f"exit status {code}"
                    reason = child.stdout.read().decode(errors="replace") or how
                    self._failure = f"rank {rank} (pid {child.pid}) ended: {reason}"
            return self._failure

    def close(self) -> None:
        with self._lock:
            children, self._children = self._children, []
        for child in children:
            child.kill()
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=10)


def _child_main() -> None:
    """Read a spec from standard input. Standard output carries only the reason for a failure."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    report = os.dup(1)
    os.dup2(2, 1)
    spec = RankSpec.model_validate_json(sys.stdin.buffer.readline())

    def exit_with_leader() -> None:
        os.read(0, 1)  # the pipe closes however the leader ends
        os._exit(0)

    threading.Thread(target=exit_with_leader, daemon=True).start()
    try:
        run_follower(spec)
    except Exception as error:
        reason = str(error) if isinstance(error, ShoalError) else repr(error)
        os.write(report, reason.encode()[:4000])
        if not isinstance(error, ShoalError):
            raise
        sys.exit(1)


if __name__ == "__main__":
    _child_main()
