"""Compiles each new grammar in another process first, so that none can take a replica down.

llguidance recurses as deep as a grammar's rules refer to each other, and a stack overflow in native
code cannot be caught. That process runs this file, and imports nothing of Shoal's.
"""

import functools
import os
import queue
import resource
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

T = TypeVar("T")

_TRIAL_STACK = 2**25
_REAL_STACK = 4 * _TRIAL_STACK
_MAX_SECONDS = 30
_MAX_MEMORY = 2**30
_stack_setting = threading.Lock()


def parser_limits(*, roomy: bool) -> LLParserLimits:
    """The usual ones stop at about 500 optional properties."""
    if roomy:
        return LLParserLimits(verbose_errors=False, max_items_in_row=10**5, step_max_items=10**6)
    return LLParserLimits(verbose_errors=False)


def on_deep_stack(work: Callable[[], T], size: int = _REAL_STACK) -> T:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    with _stack_setting:
        usual = threading.stack_size(size)
        try:
            threading.Thread(target=run, name="shoal-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome.result()


class _Trier:
    def __init__(self) -> None:
        self._line, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is not for it; it ends when its line closes
            )
        self._line.recv_bytes()

    def fault(self, grammar: str) -> str | None:
        try:
            self._line.send_bytes(grammar.encode())
            if self._line.poll(_MAX_SECONDS):
                self._line.recv_bytes()
                return None
            fault = f"it takes over {_MAX_SECONDS} s to compile"
        except (EOFError, OSError):
            fault = "its rules nest too deeply, or it needs too much memory"
        self.process.kill()
        self.process.wait()
        self._line.close()
        return fault


_idle: queue.SimpleQueue[_Trier] = queue.SimpleQueue()


def fault_in(grammar: str) -> str | None:
    """Why it must not be compiled here, if it must not."""
    try:
        while (trier := _idle.get_nowait()).process.poll() is not None:
            pass
    except queue.Empty:
        trier = _Trier()
    if (fault := trier.fault(grammar)) is None:
        _idle.put(trier)
    return fault


def _try(grammar: str, tokenizer: LLTokenizer) -> None:
    limits = parser_limits(roomy=True)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    if matcher.is_error():  # it may only name tokens that this tokenizer lacks
        LLMatcher.validate_grammar(grammar, limits=limits)
    else:
        matcher.compute_bitmask()


def _serve(line: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    most = _MAX_MEMORY if hard == resource.RLIM_INFINITY else min(_MAX_MEMORY, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
    tokenizer = LLTokenizer("byte")
    while True:
        line.send_bytes(b"ready")
        try:
            grammar = line.recv_bytes().decode()
        except EOFError:
            os._exit(0)
        try:
            on_deep_stack(functools.partial(_try, grammar, tokenizer), _TRIAL_STACK)
        except ValueError:
            continue  # the real compilation will name it


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
