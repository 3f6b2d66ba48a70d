"""Compiles each new grammar in another process first, so that none can take a replica down.

llguidance recurses as deep as a grammar's rules refer to each other, and a stack overflow in native
code cannot be caught. That process runs this file, and imports nothing of Shoal's.
"""

import functools
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from hashlib import blake2b
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

T = TypeVar("T")

_TRIAL_STACK = 2**25
_REAL_STACK = 4 * _TRIAL_STACK
_MAX_CPU_S = 10
_MAX_WAIT_S = 120
_MAX_REMEMBERED = 1024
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
        with suppress(EOFError, OSError):
            self._line.send_bytes(grammar.encode())
            if self._line.poll(_MAX_WAIT_S):
                return self._line.recv_bytes().decode() or None
        self.process.kill()
        self._line.close()
        if self.process.wait() in (-signal.SIGPROF, -signal.SIGKILL):
            return f"it takes over {_MAX_CPU_S} s to compile"
        return "its rules nest too deeply, or it needs too much memory"


_idle: queue.SimpleQueue[_Trier] = queue.SimpleQueue()
_faults: OrderedDict[bytes, str] = OrderedDict()


def fault_in(grammar: str) -> str | None:
    """Why it cannot be used, if the trial shows that."""
    digest = blake2b(grammar.encode()).digest()
    if known := _faults.get(digest):
        return known
    try:
        while (trier := _idle.get_nowait()).process.poll() is not None:
            pass
    except queue.Empty:
        trier = _Trier()
    if fault := trier.fault(grammar):
        _faults[digest] = fault[:1000]
        if len(_faults) > _MAX_REMEMBERED:
            _faults.popitem(last=False)
    if trier.process.returncode is None:
        _idle.put(trier)
    return fault


def _try(grammar: str, tokenizer: LLTokenizer) -> str:
    limits = parser_limits(roomy=True)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()
        return ""
    # It may only name tokens that this tokenizer lacks.
    return (
        LLMatcher.validate_grammar(grammar, limits=limits)
        if "<" in grammar
        else matcher.get_error()
    )


def _serve(line: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    most = _MAX_MEMORY if hard == resource.RLIM_INFINITY else min(_MAX_MEMORY, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
    tokenizer = LLTokenizer("byte")
    fault = ""
    while True:
        try:
            line.send_bytes(fault.encode())
            grammar = line.recv_bytes().decode()
        except (EOFError, OSError):
            os._exit(0)
        signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_S)  # whose signal ends the process
        try:
            fault = on_deep_stack(functools.partial(_try, grammar, tokenizer), _TRIAL_STACK)
        except ValueError as error:
            fault = str(error)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
