"""Small sums in one kernel, which reads the other GPUs' memory over NVLink.

torch's symmetric memory is in alpha, and its public half needs `init_process_group`. So this
module, and no other, uses the names behind it. tests/simulated_cuda/test_one_shot.py fails if
they move.
"""

import secrets
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import permutations
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import _autograd, _distributed_c10d

from shoal.worker.collectives.torch_backends import Store, mark_queue

c10d: Any = _distributed_c10d

MAX_BYTES = 256 << 10  # where torch's own choice leaves this algorithm
MAX_RANKS = 8
DTYPES = (torch.bfloat16, torch.float32)
_VECTOR_BYTES = 16
_RELEASE_S = 5.0
_IDLE_ROUNDS = 50  # of a millisecond each: a step that had already begun may yet launch its graph


def joined_by_nvlink(gpus: Sequence[int]) -> bool:
    """The kernel signals with atomic operations on a peer's memory, which PCIe does not promise."""
    links = c10d._detect_dma_connectivity(_autograd.DeviceType.CUDA, "nvlink").matrix
    return all(one != other and links[one][other] for one, other in permutations(gpus, 2))


class OneShotSum:
    """Each rank makes one alone, and then all `meet`. Every rank gets the same bits."""

    # torch numbers the meetings of a process, and two processes meet only under the same number.
    meetings: ClassVar[int] = 0

    def __init__(self, device: torch.device) -> None:
        self._device, self._group = device, f"shoal-{secrets.token_hex(8)}"
        memory = c10d._SymmetricMemory.empty_strided_p2p((MAX_BYTES,), (1,), torch.uint8, device)
        self._memory: Tensor = memory

    def meet(self, store: Store, rank: int, size: int) -> None:
        """No rank may sum until all have returned from this."""
        OneShotSum.meetings += 1
        self._process_group = c10d.ProcessGroup(store, rank, size)  # the registry does not hold it
        c10d._register_process_group(self._group, self._process_group)
        weakref.finalize(self, c10d._unregister_process_group, self._group)
        self._peers = c10d._SymmetricMemory.rendezvous(self._memory, self._group)
        with torch.inference_mode(False):  # any thread may write them
            self._signals = [self._peers.get_signal_pad(r, dtype=torch.int32) for r in range(size)]
        self._own_signals = self._signals[rank]
        self._clear_signals()  # CUDA could not load this kernel later, beside one that is stuck
        torch.cuda.synchronize(self._device)

    @staticmethod
    def takes(x: Tensor) -> bool:
        """It depends only on what is the same on every rank."""
        return x.dtype in DTYPES and 0 < x.nbytes <= MAX_BYTES and x.nbytes % _VECTOR_BYTES == 0

    def __call__(self, x: Tensor) -> Tensor:
        if not x.is_contiguous() or x.storage_offset() * x.itemsize % _VECTOR_BYTES:
            x = x.clone(memory_format=torch.contiguous_format)
        shared = self._memory[: x.nbytes].view(x.dtype).view(x.shape)
        total: Tensor = torch.ops.symm_mem.one_shot_all_reduce_copy(shared, x, "sum", self._group)
        return total

    def release(self) -> None:
        """Let kernels that wait for a lost rank end, with garbage. No sum is right after this.

        They have no time-out. Each waits for its slot in a peer's signals to be 0, and then for
        the peer's slot in its own to be 1.
        """
        deadline, idle_rounds = time.monotonic() + _RELEASE_S, 0
        with suppress(RuntimeError):  # a GPU that has faulted runs nothing any more
            beside = torch.cuda.Stream(self._device)
            while idle_rounds < _IDLE_ROUNDS and time.monotonic() < deadline:
                is_done = mark_queue(self._device)
                with torch.cuda.stream(beside):
                    self._clear_signals()
                    self._own_signals.fill_(1)
                time.sleep(0.001)
                idle_rounds = idle_rounds + 1 if is_done() else 0

    def _clear_signals(self) -> None:
        for signals in self._signals:
            signals.fill_(0)
