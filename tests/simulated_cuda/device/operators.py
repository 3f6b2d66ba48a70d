"""Gives every operator that has a CPU kernel a CUDA kernel, which applies CUDA's rules first.

torch builds all other operators out of these.
"""

from functools import partial

import torch

from tests.simulated_cuda.device import copies
from tests.simulated_cuda.device.gpu import Fault, gpu_of
from tests.simulated_cuda.device.graphs import launch
from tests.simulated_cuda.device.memory import CPU, on_gpu, spoil, tensors_in
from tests.simulated_cuda.device.runtime import Generator
from tests.simulated_cuda.device.scaled_mm import scaled_mm

# The host needs their result, or the size of it.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "_index_put_impl_"}
_FLOATS_ONLY = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
_DEVICE_ASSERTS = ("out of bounds", "out of range", "out of DATA bounds", "probability tensor")
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_libraries = []  # a registration lasts as long as its library


def install():
    kernels = {"copy_": copies.copy_, "_to_copy": copies.to_copy, "resize_": _resize}
    kernels["mm.dtype"] = lambda left, right, dtype: (
        left.to(dtype) @ right.to(dtype)
    )  # CUDA's alone
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, name = qualified.partition("::")
        if namespace == "aten" and name not in kernels:
            packet, _, overload = name.partition(".")
            kernels[name] = _kernel(getattr(getattr(torch.ops.aten, packet), overload or "default"))
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CUDA")


def _kernel(op):
    if op.is_view or op._opname == "set_":  # they touch no data
        return partial(op.redispatch, _ON_CPU)
    return partial(_allocate if op._opname in ("empty", "empty_strided") else _compute, op)


def _allocate(op, *args, device, **kwargs):
    return on_gpu(spoil(op(*args, device=CPU, **kwargs)), gpu_of(device))


def _resize(x, size, **_):
    if x.numel() != torch.Size(size).numel():
        x.data = x.new_empty(size)
    elif list(x.shape) != size:
        x.data = x.view(size)
    return x


def _compute(op, *args, **kwargs):
    name = op._opname
    gpu = gpu_of(kwargs.get("device") or _common_device(name, args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = CPU
    if (generator := kwargs.get("generator")) and not Generator.is_on_gpu(generator):
        raise Fault(f"{name} on a GPU has a generator of the CPU")
    if name in _FLOATS_ONLY and not args[0].is_floating_point():
        raise Fault(f"CUDA has no {name} for {args[0].dtype}")
    if reason := _reason_to_wait(name, args, kwargs):
        gpu.wait(reason)
    return launch(gpu, name, partial(_on_cpu, gpu, op), args, kwargs)


def _on_cpu(gpu, op, args, kwargs):
    # A number that stood for a tensor arrives as a number again, which `remainder.Tensor` refuses.
    overload = op.overloadpacket if op._opname.startswith(("remainder", "fmod", "bitwise")) else op
    if op._opname == "_scaled_mm":
        overload = scaled_mm
    try:
        return overload(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if not any(words in str(error) for words in _DEVICE_ASSERTS) or "Dimension" in str(error):
            raise
        gpu.error = torch.AcceleratorError(f"device-side assert triggered in {op}: {error}")
        raise gpu.error from None


def _common_device(name, args, kwargs):
    if name in _INDEXING:  # torch uploads indices by itself
        args = (args[0], [i for i in tensors_in(args[1]) if i.is_cuda], *args[2:])
    written = args[0] if name.endswith("_") else kwargs.get("out")
    # A host tensor with no dimensions is read as a number.
    tensors = [x for x in tensors_in((args, kwargs)) if x.is_cuda or x.dim() or x is written]
    devices = {x.device for x in tensors}
    if len(devices) > 1:
        raise Fault(f"{name} mixes tensors on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop()


def _reason_to_wait(name, args, kwargs):
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        return name
    if name in _INDEXING:
        indices = tensors_in(args[1])
        if not all(index.is_cuda for index in indices):
            return "an upload of indices"
        # `x[mask] = number` becomes a masked fill.
        fills = name != "index" and len(indices) == args[2].numel() == 1 and not args[2].is_cuda
        if not fills and any(index.dtype == torch.bool for index in indices):
            return "a boolean mask"
    return None
