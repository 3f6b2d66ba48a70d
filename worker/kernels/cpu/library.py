"""Loads the C library. Its types and functions are those of csrc/api.h."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cffi
import torch
from torch import Tensor

PATH = Path(__file__).with_name("libshoal.cpu.so")
# Fastest first.
INSTRUCTION_SETS = (
    "amx",
    "avx512bf16",
    "avx512vnni",
    "avx512",
    "avxvnni",
    "avx2",
    "neon",
    "portable",
)

ffi: Any = cffi.FFI()
ffi.cdef((PATH.parent / "csrc" / "api.h").read_text())
ffi.cdef("".join(f"Routines *shoal_routines_{isa}(void);" for isa in INSTRUCTION_SETS))
constants = ffi.dlopen(None)  # any library gives the header's enums

CPU = torch.device("cpu")  # always named, as the caller may have set another default
TYPES = {
    torch.float32: constants.FLOAT32,
    torch.bfloat16: constants.BFLOAT16,
    torch.float16: constants.FLOAT16,
    torch.int8: constants.INT8,
}
GATES = {None: constants.NO_GATE} | {
    name: getattr(constants, name.upper()) for name in ("silu", "gelu_tanh", "relu2", "sigmoid")
}

_ANY_POINTER = ffi.typeof("void *")


def pointer(tensor: Tensor | None) -> Any:
    """It does not keep the tensor alive."""
    return ffi.NULL if tensor is None else ffi.cast(_ANY_POINTER, tensor.data_ptr())


def check(status: int) -> None:
    if status == constants.OUT_OF_RANGE:
        raise IndexError("a token, position, slot, block or expert is out of range")


class Routines:
    """The kernels of one instruction set. A call releases the GIL."""

    def __init__(self, library: Any, isa: str) -> None:
        table = getattr(library, f"shoal_routines_{isa}")()
        vars(self).update({name: getattr(table, name) for name in dir(table)})
        self.isa = isa

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., int]: ...


def open_library(path: Path) -> Any:
    return ffi.dlopen(str(path), os.RTLD_NODELETE)  # its threads never end


@cache
def load_library() -> Any:
    """None if the package was installed without a C compiler."""
    try:
        return open_library(PATH)
    except OSError:
        return None


def runnable_routines() -> dict[str, Routines]:
    """The instruction sets that the compiler built and this processor has, fastest first."""
    library = load_library()
    if library is None:
        return {}
    built = [isa for isa in INSTRUCTION_SETS if hasattr(library, f"shoal_routines_{isa}")]
    runnable = [isa for isa in built if library.shoal_can_run(isa.encode())]
    runnable.sort(key=lambda isa: not library.shoal_suits(isa.encode()))
    return {isa: Routines(library, isa) for isa in runnable}
