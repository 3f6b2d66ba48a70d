"""Finds what a graph cannot hold in code that is not Shoal's, by watching it run plainly.

CUDA would find a wait too, but only by spoiling the capture. It says nothing of a value that comes
from the host, or from an earlier pass, and is then the same in every replay.

torch documents dispatch modes, but keeps them in a private module.
"""

import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from shoal.worker.devices.graphs import Work

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WAITING = {"histc", "_linalg_check_errors"}  # which have no such tag
_PUTTING = {"index_put", "index_put_", "_index_put_impl_"}
_NOT_CALLERS = (str(Path(torch.__file__).parent), __file__)


class Watch(TorchDispatchMode):
    """A `Capture` that only runs the work. It never interrupts it, so ranks stay in step.

    The model must have run before, as a first pass may wait while it sets things up.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches = 0  # about so many, in the longest pass
        self._obstacle: str | None = None
        self._work: Work | None = None
        self._trace: list[tuple[object, list[object]]] = []  # each operation, with its numbers
        self._made: WeakSet[UntypedStorage] = WeakSet()
        self._made_earlier: WeakSet[UntypedStorage] = WeakSet()

    def __call__(self, work: Work) -> Work:
        self._work, self._trace = work, []
        self._made_earlier |= self._made
        with self:
            work()
        self.launches = max(self.launches, len(self._trace))
        return work

    def obstacle(self) -> str | None:
        """It repeats the last work, which must do exactly the same again."""
        assert self._work is not None
        trace = self._trace
        self(self._work)
        if self._obstacle is None and repr(trace) != repr(self._trace):
            return "it does not run the same operations in every pass"
        return self._obstacle

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # operations then arrive before torch splits them
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        given = _flattened([*args, *kwargs.values()])
        inputs, outputs = _tensors(given), _tensors(_flattened([result]))
        if not any(x.is_cuda for x in (*inputs, *outputs)):
            return result
        self._made |= _storages(outputs) - _storages(inputs)
        if not func.is_view:
            numbers = [x for x in given if not isinstance(x, Tensor) or not x.is_cuda]
            self._trace.append((func, numbers))
        name = func.overloadpacket.__name__
        read = [] if func.is_view else inputs[name == "copy_" :]
        if _waits(func, name, args, kwargs):
            self._note("it waits for the GPU")
        elif _crosses(name, args, inputs, outputs):
            self._note("it copies between the host and the GPU")
        elif any(storage in self._made_earlier for storage in _storages(read)):
            self._note("it reads a tensor that it kept from an earlier pass")
        return result

    def _note(self, obstacle: str) -> None:
        if self._obstacle is None:
            frames = reversed(traceback.extract_stack())
            caller = next(f for f in frames if not f.filename.startswith(_NOT_CALLERS))
            self._obstacle = f"{obstacle}, at {Path(caller.filename).name}:{caller.lineno}"


def _waits(func: Any, name: str, args: Sequence[Any], kwargs: Any) -> bool:
    """Whether the host needs the result, or the size of it."""
    if name == "index" or name in _PUTTING:
        return _has_mask(args[1]) and not _is_masked_fill(name, args)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITING or not _WAITING_TAGS.isdisjoint(func.tags)


def _crosses(name: str, args: Sequence[Any], inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    if name == "lift_fresh":  # all that is seen of `torch.tensor(..., device="cuda")`
        return True
    on_host = [x for x in (*inputs, *outputs) if not x.is_cuda and x.numel()]
    if name in ("copy_", "_to_copy") or name in _PUTTING:
        return bool(on_host) and not _is_masked_fill(name, args)
    return any(x.dim() for x in on_host)  # one with no dimensions is read as a number


def _is_masked_fill(name: str, args: Sequence[Any]) -> bool:
    """`x[mask] = number`"""
    if name not in _PUTTING:
        return False
    indices, value = _tensors(args[1]), args[2]
    is_number = value.numel() == 1 and not value.is_cuda
    return is_number and len(indices) == 1 and indices[0].is_cuda and _has_mask(indices)


def _has_mask(indices: Iterable[Any]) -> bool:
    return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(indices))


def _storages(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    return {x.untyped_storage() for x in tensors if x.is_cuda}


def _flattened(values: Iterable[Any]) -> list[Any]:
    return [x for each in values for x in (each if isinstance(each, list | tuple) else [each])]


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]
