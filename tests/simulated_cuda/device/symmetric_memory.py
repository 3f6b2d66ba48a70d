"""torch's symmetric memory and its one-shot sum, with the rules and signals of torch's source.

A rank's memory is a mapped file, so ranks may be threads or processes. As on a GPU, a sum that
waits for a peer ends only when its signals say so.
"""

import os
import tempfile
import time
from types import SimpleNamespace

import torch
from torch._C import _distributed_c10d as c10d

from tests.simulated_cuda.device.gpu import GPUS, Fault, gpu_of, thread
from tests.simulated_cuda.device.graphs import launch
from tests.simulated_cuda.device.memory import on_gpu, spoil

REAL = SimpleNamespace(memory=c10d._SymmetricMemory, connectivity=c10d._detect_dma_connectivity)
_HEADER = 128  # bytes before the buffer: the signals, then a description of the latest sum
_FOR_EVER_S = 60

_allocations = {}  # by address
_libraries = []


def install():
    c10d._SymmetricMemory = SymmetricMemory
    c10d._detect_dma_connectivity = detect_connectivity
    _libraries.append(library := torch.library.Library("symm_mem", "IMPL"))
    library.impl("one_shot_all_reduce_copy", _one_shot_all_reduce_copy, "CUDA")


def detect_connectivity(device_type, kind):
    assert (device_type.name, kind) == ("CUDA", "nvlink")
    return SimpleNamespace(matrix=[[18 * (one is not other) for other in GPUS] for one in GPUS])


class SymmetricMemory:
    def __init__(self, gpu, size):
        self.gpu, self.size, self.group, self._sums = gpu, size, None, 0
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.own = self._map(self._file.name)

    @classmethod
    def empty_strided_p2p(cls, size, stride, dtype, device):
        self = cls(gpu_of(device), torch.Size(size).numel() * dtype.itemsize)
        buffer = spoil(self.own[_HEADER:].view(dtype)).as_strided(size, stride)
        _allocations[buffer.data_ptr()] = self
        return on_gpu(buffer, self.gpu)

    @staticmethod
    def rendezvous(tensor, group_name):
        self = _allocation_of(tensor)
        if self.group is None:
            if thread.graph:
                raise Fault("a rendezvous during a capture")
            self._meet(group_name)
        if self.group != group_name:
            raise Fault("memory that is shared with another group")
        return self

    def get_signal_pad(self, rank, sizes=(), dtype=torch.uint32):
        return on_gpu(self._peers[rank][: _HEADER // 2].view(dtype), self.gpu)

    def sum(self, shared, local):
        """Every rank adds in rank order, and rounds after each addition."""
        self._sums += 1
        shared.copy_(local)
        self._notes[self._rank][:3] = self._sums, local.numel(), local.itemsize
        self._barrier()
        calls = {tuple(note[:3]) for note in self._notes if note[0] == self._sums}
        if len(calls) > 1:
            raise Fault(f"the ranks disagree on a one-shot sum: {calls}")
        start = _HEADER + shared.data_ptr() - self.own[_HEADER:].data_ptr()
        first, *others = (p[start : start + local.nbytes].view(local.dtype) for p in self._peers)
        total = sum(others, first).view(local.shape)
        self._barrier()
        return total

    def _map(self, path):
        return torch.from_file(path, shared=True, size=_HEADER + self.size, dtype=torch.uint8)

    def _meet(self, group_name):
        group = c10d._resolve_process_group(group_name)
        store, self._rank, ranks = group.get_group_store(), group.rank(), range(group.size())

        def gather(key, text):
            store.set(f"{key}/{self._rank}", text)
            return [store.get(f"{key}/{rank}").decode() for rank in ranks]

        if len(set(gather("gpu", str(self.gpu.device)))) < len(ranks):
            raise RuntimeError("detected allocations from overlapping devices from different ranks")
        paths = gather("file", self._file.name)
        if any(os.path.getsize(path) != _HEADER + self.size for path in paths):
            raise Fault("the ranks' symmetric memories differ in size")
        self._peers = [self._map(path) for path in paths]
        words = [peer[:_HEADER].view(torch.int32).numpy() for peer in self._peers]
        self._signals, self._notes = zip(*((each[:16], each[16:]) for each in words), strict=True)
        gather("mapped", "")
        self._file.close()
        self.group = group_name

    def _barrier(self):
        others = [rank for rank in range(len(self._peers)) if rank != self._rank]
        for rank in others:
            _swap(self._signals[rank], self._rank, 0, 1)
        for rank in others:
            _swap(self._signals[self._rank], rank, 1, 0)


def _swap(signals, slot, awaited, new):
    deadline = time.monotonic() + _FOR_EVER_S
    while signals[slot] != awaited:
        if time.monotonic() > deadline:
            raise Fault("a one-shot sum would wait for ever")
        time.sleep(1e-4)
    signals[slot] = new


def _allocation_of(tensor):
    if (allocation := _allocations.get(tensor.untyped_storage().data_ptr())) is None:
        raise Fault("a tensor that is not from empty_strided_p2p")
    return allocation


def _alignment(x):
    sizes = (x.storage_offset() * x.itemsize, x.nbytes)
    return next(unit for unit in (16, 8, 4, 2, 1) if not any(size % unit for size in sizes))


def _one_shot_all_reduce_copy(shared, local, reduce_op, group_name):
    memory = SymmetricMemory.rendezvous(shared, group_name)
    rules = {
        "contiguous tensors": shared.is_contiguous() and local.is_contiguous(),
        "equal shapes and dtypes": (shared.shape, shared.dtype) == (local.shape, local.dtype),
        "bfloat16 or float32": local.dtype in (torch.bfloat16, torch.float32),
        "a sum": reduce_op == "sum",
        "equal alignments of 4 bytes or more": _alignment(shared) == _alignment(local) >= 4,
        "the current GPU": shared.device == local.device == gpu_of().device,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise Fault(f"one_shot_all_reduce_copy needs {', '.join(broken)}")
    return launch(memory.gpu, "one_shot_all_reduce", memory.sum, shared, local)
