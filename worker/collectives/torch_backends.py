"""gloo and NCCL back ends, made without `init_process_group`.

That function allows one world per process and gives gloo no address to bind, while a process may
hold several engines and must be able to keep to loopback. So this module, and no other, uses the
underscored names behind it. tests/worker/collectives/test_distributed.py fails if they move.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

Store: TypeAlias = c10d.Store

# torch's own NCCL time-out misses CUDA graphs, so `DistributedCollective` keeps time instead.
_NEVER = timedelta(days=365)


def open_store(host: str, port: int, timeout_s: float, listener: int | None = None) -> Store:
    """Where ranks leave their addresses. Given a listening descriptor, this process serves it."""
    return c10d.TCPStore(
        host,
        port,
        is_master=listener is not None,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def mark_queue(device: torch.device) -> Callable[[], bool]:
    """A test of whether all the work now queued on the GPU has finished."""
    torch.cuda.set_device(device)
    event = torch.cuda.Event()
    event.record()
    return event.query


class TorchBackend:
    """Collectives on contiguous tensors. On a GPU they join the current stream and return."""

    def __init__(self, store: Store, rank: int, size: int, host: str, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        connect = _connect_nccl if self._on_gpu else _connect_gloo
        self._backend = connect(store, rank, size, host, device)

    def all_reduce(self, x: Tensor, timeout_s: float) -> None:
        self._call("allreduce", dist.AllreduceOptions(), timeout_s, [x])

    def all_gather(self, parts: Tensor, x: Tensor, timeout_s: float) -> None:
        options = c10d.AllgatherOptions()
        self._call("_allgather_base", options, timeout_s, parts.view(-1), x.view(-1))

    def gather(self, parts: Tensor | None, x: Tensor, timeout_s: float) -> None:
        """Only rank 0 has `parts`."""
        outputs = [] if parts is None else [list(parts.unbind())]
        self._call("gather", dist.GatherOptions(), timeout_s, outputs, [x])

    def broadcast(self, x: Tensor, timeout_s: float) -> None:
        self._call("broadcast", dist.BroadcastOptions(), timeout_s, [x])

    def has_failed(self) -> bool:
        """Whether NCCL has given up, after which its results are garbage."""
        return self._on_gpu and self._backend.get_error() != c10d.ErrorType.SUCCESS

    def abort(self) -> None:
        """End NCCL's running kernels. It returns once no CUDA graph holds one of them."""
        self._backend.abort()

    def _call(self, name: str, options: Any, timeout_s: float, *tensors: object) -> None:
        options.asyncOp = False
        options.timeout = timedelta(seconds=timeout_s)
        if (work := getattr(self._backend, name)(*tensors, options)) is not None:
            work.wait()


def _connect_gloo(store: Any, rank: int, size: int, host: str, _: torch.device) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout = store.timeout
    return gloo(store, rank, size, options)


def _connect_nccl(store: Store, rank: int, size: int, host: str, device: torch.device) -> Any:
    if ip_address(host).is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # report, and spare the process
    torch.cuda.set_device(device)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _NEVER
    backend = dist.ProcessGroupNCCL(store, rank, size, options)
    backend.eager_connect_single_device(device)
    return backend
