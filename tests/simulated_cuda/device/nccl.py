"""NCCL's interface over gloo. Ranks whose calls differ raise, where NCCL would hang or corrupt."""

from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.simulated_cuda.device import symmetric_memory
from tests.simulated_cuda.device.gpu import Fault, gpu_of
from tests.simulated_cuda.device.graphs import launch
from tests.simulated_cuda.device.memory import tensors_in

_DESCRIPTION_BYTES = 64


def install():
    dist.ProcessGroupNCCL = ProcessGroup
    symmetric_memory.install()


class ProcessGroup:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size = store, rank, size

    def eager_connect_single_device(self, device):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = self._store.timeout
        self._gloo = dist.ProcessGroupGloo(self._store, self._rank, self._size, options)
        self._gpu = gpu_of(device)

    def allreduce(self, tensors, options):
        self._launch("allreduce", tensors)

    def broadcast(self, tensors, options):
        self._launch("broadcast", tensors)

    def _allgather_base(self, gathered, own, options):
        self._launch("_allgather_base", gathered, own)

    def gather(self, outputs, tensors, options):
        parts, [own] = tensors_in(outputs), tensors
        wanted = [(own.shape, own.dtype)] * self._size * (self._rank == options.rootRank)
        if [(part.shape, part.dtype) for part in parts] != wanted:
            raise Fault(
                "gather needs a place for each rank's tensor on the root, and none elsewhere"
            )
        self._launch("gather", outputs, tensors)

    def get_error(self):
        return torch._C._distributed_c10d.ErrorType.SUCCESS

    def abort(self):
        self._gloo = None  # that closes its sockets, which wakes any rank that waits for this one

    def _launch(self, name, *arguments):
        tensors = tensors_in(arguments)
        if any(x.device != self._gpu.device or not x.is_contiguous() for x in tensors):
            raise Fault(f"{name} needs contiguous tensors on {self._gpu.device}")
        description = f"{name} of {tensors[-1].numel()} {tensors[-1].dtype}"
        launch(self._gpu, name, partial(self._exchange, name, description), *arguments)

    def _exchange(self, name, description, *arguments):
        own = torch.tensor(list(description.ljust(_DESCRIPTION_BYTES).encode()), dtype=torch.uint8)
        everyone = own.new_empty(self._size, _DESCRIPTION_BYTES)
        self._call("_allgather_base", everyone.view(-1), own)
        calls = [bytes(row).decode().strip() for row in everyone.tolist()]
        if len(set(calls)) > 1:
            raise Fault(f"the ranks disagree on a collective: {calls}")
        self._call(name, *arguments)

    def _call(self, name, *arguments):
        if (gloo := self._gloo) is None:
            raise RuntimeError("the communicator was aborted")
        getattr(gloo, name)(*arguments).wait()
