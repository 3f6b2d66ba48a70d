"""Gives the same bytes a name on the host and a name on a GPU."""

import ctypes
import dataclasses

import torch

from tests.simulated_cuda.device.gpu import thread

CPU = torch.device("cpu")
_DLPACK_CPU, _DLPACK_CUDA = 1, 2

_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("kind", ctypes.c_int32), ("index", ctypes.c_int32))


def _relabel(x, kind, index):
    """DLPack takes an exporter's word for where the data is."""
    capsule = torch._C._to_dlpack(x)
    header = _DLTensor.from_address(_open_capsule(capsule, b"dltensor"))
    header.kind, header.index = kind, index
    return torch._C._from_dlpack(capsule)


def on_gpu(x, gpu):
    """Hand a new host tensor's memory to a GPU."""
    gpu.has_context = True
    result = _relabel(x, _DLPACK_CUDA, gpu.device.index)
    if thread.graph:
        thread.graph.adopt(result)
    return result


def on_host(x):
    if not x.is_cuda:
        return x
    if not x.numel():  # an operator may resize its `out`, which borrowed memory does not allow
        return torch.empty(x.shape, dtype=x.dtype, device=CPU)
    return _relabel(x, _DLPACK_CPU, 0)


def by_address(x):
    """Like `on_host`, but it does not keep the memory alive."""
    alias = torch.empty(0, dtype=x.dtype, device=CPU)
    return alias.set_(bytes_of(x).untyped_storage(), x.storage_offset(), x.shape, x.stride())


def bytes_of(x):
    """The whole of a tensor's storage, by address."""
    storage = x.untyped_storage()
    raw = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=torch.uint8, device=CPU).set_(raw)


def pin(x):
    x.untyped_storage().simulated_pin = True
    return x


def is_pinned(x):
    return hasattr(x.untyped_storage(), "simulated_pin") or is_registered(x)


REGISTERED = set()  # the addresses of memory that was pinned in place


def is_registered(x):
    return x.untyped_storage().data_ptr() in REGISTERED


def spoil(x):
    """Fill a host tensor with values that cannot pass for a result, or for an index."""
    if x.is_floating_point() or x.is_complex():
        return x.fill_(torch.nan)
    return x.fill_(True if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max, 1 << 30))


def map_tensors(function, value):
    """A copy of nested lists, tuples, dicts and dataclasses, with each tensor replaced."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return function(value)
    if kind in (list, tuple):
        return kind([map_tensors(function, item) for item in value])
    if kind is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        return kind(**map_tensors(function, fields))
    return value


def tensors_in(value):
    found = []
    map_tensors(lambda x: found.append(x) or x, value)
    return found
