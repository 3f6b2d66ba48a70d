"""Checks each Triton launch, notes when it would compile, and runs it under the interpreter."""

import inspect
import threading
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.kernels_triton.interpreter import mend_interpreter
from tests.simulated_cuda.device.gpu import Fault, gpu_of, thread
from tests.simulated_cuda.device.graphs import launch
from tests.simulated_cuda.device.memory import tensors_in

_LARGEST_GRID = (2**31 - 1, 65535, 65535)

_interpreter_lock = threading.Lock()  # it keeps the running program's id in a global
_local = threading.local()


def install():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.interpreter import InterpretedFunction

    target, interpret = GPUTarget("cuda", 90, 32), InterpretedFunction.run
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    mend_interpreter(pytest.MonkeyPatch())

    def compute(kernel, grid, args, kwargs):
        with _interpreter_lock, np.errstate(all="ignore"):  # a GPU does not warn
            interpret(kernel, *args, grid=grid, warmup=False, **kwargs)

    def run(kernel, *args, grid, warmup, **kwargs):
        gpu, name = gpu_of(), kernel.fn.__name__
        _check(gpu, name, grid, tensors_in((args, kwargs)))
        _compile(gpu, name, _binder(kernel, target)(*args, **kwargs)[1:])
        work = partial(compute, kernel, grid)
        if (skipped := getattr(_local, "skipped", None)) is not None:
            skipped.append(name)
            work = _do_nothing
        launch(gpu, name, work, args, kwargs)

    InterpretedFunction.run = run


@contextmanager
def without_arithmetic():
    """Launches are checked, counted and captured, but compute nothing. Yields their names."""
    outer = getattr(_local, "skipped", None)
    _local.skipped = []
    try:
        yield _local.skipped
    finally:
        _local.skipped = outer


def _do_nothing(*_):
    pass


def _check(gpu, name, grid, tensors):
    """Triton launches on the thread's current GPU, wherever the pointers lead."""
    if others := {str(x.device) for x in tensors if x.device != gpu.device}:
        raise Fault(f"{name} is launched on {gpu.device} with tensors on {', '.join(others)}")
    if any(size > limit for size, limit in zip(grid, _LARGEST_GRID, strict=False)):
        raise Fault(f"{name} has too large a grid, {grid}")


def _compile(gpu, name, specialization):
    if (binary := f"{name}{specialization}") not in gpu.binaries:
        if thread.graph:
            raise Fault(f"{name} compiles during a capture")
        gpu.binaries.append(binary)


@cache
def _binder(kernel, target):
    """Triton's own function from a launch's arguments to the key of its binary."""
    from triton.compiler import make_backend
    from triton.runtime.jit import KernelParam, create_function_from_signature

    signature = inspect.signature(kernel.fn)
    any_value = kernel.kwargs["do_not_specialize"] or ()
    any_alignment = kernel.kwargs["do_not_specialize_on_alignment"] or ()
    parameters = [
        KernelParam(index, parameter, name in any_value, name in any_alignment)
        for index, (name, parameter) in enumerate(signature.parameters.items())
    ]
    return create_function_from_signature(signature, parameters, make_backend(target))
