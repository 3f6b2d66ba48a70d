"""Launches work on a GPU. A graph is a record of launches, and never calls their caller again."""

from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.simulated_cuda.device.gpu import Fault, call_site, gpu_of, thread
from tests.simulated_cuda.device.memory import (
    by_address,
    bytes_of,
    map_tensors,
    on_gpu,
    on_host,
    spoil,
    tensors_in,
)


def launch(gpu, name, work, *arguments):
    """Call `work` on the host's names for the arguments, and return its tensors on the GPU.

    `work` must hold no device tensor itself, or a graph would keep that tensor alive.
    """
    gpu.launch(name)
    outputs = thread.graph.record(gpu, name, work, arguments) if thread.graph else []
    originals = {}

    def lend(x):
        alias = on_host(x)
        originals[id(alias)] = x
        return alias

    def take_back(result):
        original = originals.get(id(result))
        is_new = original is None or original.shape != result.shape
        outputs.append(result if is_new else None)
        if original is None:
            return on_gpu(result, gpu)
        if is_new:  # an `out` that was resized
            original.data = on_gpu(result, gpu)
        return original

    aliases = map_tensors(lend, arguments)
    return map_tensors(take_back, work(*aliases))


def compute_aside(name, work, *arguments):
    """Work of the test's own, which a graph repeats but which does not count as a launch."""
    if thread.graph:
        thread.graph.record(gpu_of(), name, work, arguments)
    work(*map_tensors(on_host, arguments))


class Graph:
    def __init__(self):
        self._gpu = None
        self._launches = []
        self._own = {}  # what was allocated during the capture, by storage
        self._borrowed = {}  # every other storage: a weak reference, and who uses it
        self._before = []  # each borrowed storage, and its bytes before the capture

    def adopt(self, x):
        self._own[x.untyped_storage()._cdata] = x

    def record(self, gpu, name, work, arguments):
        """Keep addresses and scalars as they are now. Returns a list for the launch's outputs."""
        if gpu is not self._gpu:
            raise Fault(f"{name} runs on {gpu.device} during a capture on {self._gpu.device}")

        def freeze(x):
            if not (x.is_cuda and x.numel()):
                return on_host(x).clone()
            storage = x.untyped_storage()
            if storage._cdata not in self._own and storage._cdata not in self._borrowed:
                self._borrowed[storage._cdata] = StorageWeakRef(storage), f"{name} ({call_site()})"
                self._before.append((storage, bytes_of(x), bytes_of(x).clone()))
            return by_address(x)

        outputs = []
        self._launches.append((work, map_tensors(freeze, arguments), outputs))
        return outputs

    @torch.inference_mode()
    def replay(self):
        self._gpu.launch("graph")
        for reference, user in self._borrowed.values():
            if reference.expired():
                raise Fault(f"a graph's {user} uses memory that was freed")
        for work, arguments, outputs in self._launches:
            for output, result in zip(outputs, tensors_in(work(*arguments)), strict=True):
                if output is not None:
                    output.copy_(result)

    @contextmanager
    def capture(self, **_):
        self._gpu = gpu_of()
        self._gpu.wait("a capture")
        torch.cuda.empty_cache()
        thread.graph = self
        try:
            yield
        finally:
            thread.graph = None
            self._undo()

    @torch.inference_mode()
    def _undo(self):
        """A real capture computes nothing. This one had to, to learn each result's shape."""
        for _, memory, before in self._before:
            memory.copy_(before)
        self._before.clear()
        for x in self._own.values():
            spoil(on_host(x))
