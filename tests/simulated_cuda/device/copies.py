"""A copy that does not block happens as late as CUDA allows: when somebody waits for it."""

import torch

from tests.simulated_cuda.device.gpu import Fault, call_site, gpu_of, thread
from tests.simulated_cuda.device.graphs import launch
from tests.simulated_cuda.device.memory import (
    CPU,
    is_pinned,
    is_registered,
    on_gpu,
    on_host,
    pin,
    spoil,
)


def copy_(target, source, non_blocking=False):
    if target.is_cuda and source.is_cuda:
        return launch(gpu_of(target.device), "copy_", torch.Tensor.copy_, target, source)
    if thread.graph:
        raise Fault("a copy between the host and a GPU is captured")
    if is_registered(source if target.is_cuda else target):  # it is reused, in the stream's order
        (gpu := gpu_of((target if target.is_cuda else source).device)).reach(gpu.position)
    if target.numel():
        (_upload if target.is_cuda else _download)(target, source, non_blocking)
    return target


def to_copy(x, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    device, layout = device or x.device, memory_format or torch.preserve_format
    where = device if device.type == "meta" else CPU
    target = torch.empty_like(on_host(x), dtype=dtype, device=where, memory_format=layout)
    if device.type == "cuda":
        return copy_(on_gpu(target, gpu_of(device)), x, non_blocking)
    if device.type == "cpu":
        return copy_(pin(target) if non_blocking else target, x, non_blocking)
    return target


def _upload(target, source, non_blocking):
    gpu = gpu_of(target.device)
    on_host(target).copy_(source)
    if not (non_blocking and is_pinned(source)):  # CUDA may block on pageable memory in any case
        gpu.launch("upload")
        gpu.wait("an upload")
        return
    sent, site = _contents(source), call_site()

    def check_source():
        if _contents(source) != sent:
            raise Fault(f"a pinned buffer changed before its upload ({site}) had been waited for")

    gpu.launch_copy("upload", check_source)


def _download(target, source, non_blocking):
    gpu, values = gpu_of(source.device), on_host(source).clone()
    spoil(target)
    gpu.launch_copy("download", torch.inference_mode()(lambda: target.copy_(values)))
    if not (non_blocking and is_pinned(target)):
        gpu.wait("a download")


def _contents(x):
    return x.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
