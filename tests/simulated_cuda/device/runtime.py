"""Makes torch believe in the GPUs: `torch.cuda`, streams, events, generators and pinned memory."""

import ctypes
from contextlib import nullcontext
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import torch
from torch.utils._device import _device_constructors

from tests.simulated_cuda.device.gpu import GPUS, Fault, gpu_of, thread
from tests.simulated_cuda.device.graphs import Graph
from tests.simulated_cuda.device.memory import REGISTERED, is_pinned, pin

_H100 = SimpleNamespace(name="simulated", major=9, minor=0, multi_processor_count=132)


class Stream:
    """All the streams of a GPU share one queue."""

    def __init__(self, device=None, priority=0):
        self.gpu = gpu_of(device)

    def wait_stream(self, other):
        pass

    def synchronize(self):
        self.gpu.wait("a stream")

    def record_event(self):
        event = Event()
        event.record(self)
        return event


class Event:
    def record(self, stream=None):
        self._gpu = stream.gpu if stream else gpu_of()
        self._position = self._gpu.position

    def query(self):
        self._gpu.reach(self._position)
        return True

    def synchronize(self):
        self._gpu.wait("an event", self._position)


class Generator(torch.Generator):
    """A generator of the CPU that remembers which device it was made for."""

    _made_for_gpu: ClassVar = {}  # by address, as a kernel receives another Python object

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        cls._made_for_gpu[self._cdata] = torch.device(device).type == "cuda"
        return self

    def __init__(self, device="cpu"):
        pass

    @classmethod
    def is_on_gpu(cls, generator):
        return cls._made_for_gpu.get(generator._cdata, False)


def install():
    _borrow_device_guard()
    _device_constructors()  # `with torch.device(...)` must remember them before they are wrapped
    torch.Generator = Generator
    torch._C._cuda_endAllocateToPool = _end_allocating_to_pool
    torch.empty = _with_pinning(torch.empty)
    torch.Tensor.pin_memory = lambda x: x if is_pinned(x) else pin(x.clone())
    torch.Tensor.is_pinned = is_pinned
    torch.Tensor.to = _with_index(torch.Tensor.to)
    torch.tensor = _with_index(torch.tensor)
    torch.Tensor.new_tensor = _new_tensor
    vars(torch.cuda).update(
        _lazy_init=_do_nothing,
        is_available=lambda: True,
        device_count=lambda: len(GPUS),
        current_device=lambda: thread.index,
        set_device=_set_device,
        get_device_properties=lambda device=None: _H100,
        get_device_capability=lambda device=None: (_H100.major, _H100.minor),
        manual_seed_all=_do_nothing,
        mem_get_info=lambda device=None: (gpu_of(device).total_bytes,) * 2,
        memory_reserved=lambda device=None: 0,
        max_memory_reserved=lambda device=None: gpu_of(device).peak_bytes,
        reset_peak_memory_stats=_do_nothing,
        empty_cache=_empty_cache,
        synchronize=lambda device=None: gpu_of(device).wait("the whole GPU"),
        cudart=lambda: SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: REGISTERED.add(address) or 0,
            cudaHostUnregister=REGISTERED.discard,
        ),
        Stream=Stream,
        current_stream=Stream,
        stream=nullcontext,
        Event=Event,
        CUDAGraph=Graph,
        graph=Graph.capture,
        graph_pool_handle=_do_nothing,
        is_current_stream_capturing=lambda: thread.graph is not None,
    )


def _borrow_device_guard():
    """C++ switches devices through a table of guards. The CPU's does nothing, which suits us."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]  # CUDA is device type 1


def _set_device(device):
    gpu = gpu_of(device)
    thread.index, gpu.has_context = gpu.device.index, True


def _empty_cache():
    if gpu_of().is_in_spoilt_capture:
        raise Fault("the allocator is still in a capture that CUDA has ended")


def _end_allocating_to_pool(index, pool):
    if not GPUS[index].is_in_spoilt_capture:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    GPUS[index].is_in_spoilt_capture = False


def _with_pinning(empty):
    @wraps(empty)
    def wrapper(*args, pin_memory=False, **kwargs):
        x = empty(*args, **kwargs)
        return pin(x) if pin_memory else x

    return wrapper


def _with_index(function):
    """Asked for the current device, the borrowed guard says "cpu". So "cuda" never goes bare."""

    def complete(value):
        is_bare = isinstance(value, str | torch.device) and str(value) == "cuda"
        return gpu_of().device if is_bare else value

    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*map(complete, args), **{k: complete(v) for k, v in kwargs.items()})

    return wrapper


def _new_tensor(x, data, **kwargs):
    return torch.tensor(data, **{"dtype": x.dtype, "device": x.device} | kwargs)


def _do_nothing(*_):
    pass
