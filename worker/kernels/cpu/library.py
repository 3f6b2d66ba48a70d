"""Loads the C library, and mirrors the structures and functions that it declares."""

import ctypes
from collections.abc import Callable, Mapping
from ctypes import POINTER, Structure, c_bool, c_char_p, c_double, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

PATH = Path(__file__).with_name("libshoal.cpu.so")
INSTRUCTION_SETS = ("amx", "avx512bf16", "avx512", "avx2", "portable")  # fastest first

CPU = torch.device("cpu")  # always named, as the caller may have set another default
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
GATES = {None: 0, "silu": 1, "gelu_tanh": 2}
OUT_OF_RANGE, PEER_GONE, PEER_LATE = 1, 2, 3


def _declare(*runs: tuple[type, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class Rows(Structure):
    _fields_ = _declare((c_void_p, "data"), (c_int64, "stride type"))


class Linear(Structure):
    _fields_ = _declare((c_void_p, "weight scale bias"), (c_int64, "inputs outputs type"))


class Cache(Structure):
    _fields_ = _declare(
        (c_void_p, "keys values"),
        (c_int64, "block_stride head_stride blocks heads head_dim block_size type"),
    )


class Batch(Structure):
    _fields_ = _declare(
        (c_void_p, "positions slots query_starts context_lens block_ids table_starts"),
        (c_int64, "sequences table_entries"),
    )


class AttentionSpec(Structure):
    _fields_ = _declare(
        (c_void_p, "kv_head_of sinks relative_bias"),
        (c_int64, "heads window causal reach"),
        (c_float, "scale softcap"),
    )


class Layer(Structure):
    _fields_ = _declare(
        (c_void_p, "attention_norm query_norm key_norm mlp_norm"),
        (Linear, "qkv output gate_up down"),
        (AttentionSpec, "attention"),
        (Cache, "cache"),
        (c_int64, "group"),
    )


class Decoder(Structure):
    _fields_ = _declare(
        (POINTER(Layer), "layers"),
        (c_void_p, "final_norm rotary"),
        (c_int64, "layer_count hidden positions gate"),
        (c_float, "eps"),
    )


class Group(Structure):
    _fields_ = _declare(
        (c_void_p, "segment"),
        (POINTER(c_int), "links"),
        (c_int64, "link_count rank size rounds"),
        (c_double, "timeout_s extra_spin_s"),
    )


class Routines:
    """The kernels of one instruction set. A call releases the GIL, and returns a status."""

    def __init__(self, library: ctypes.CDLL, isa: str) -> None:
        def find(name: str, *arguments: Any, result: type = c_int) -> Callable[..., int]:
            routine = getattr(library, f"shoal_{name}_{isa}")
            routine.restype, routine.argtypes = result, arguments
            return routine  # type: ignore[no-any-return]

        self.isa = isa
        threads, count, array, rows = c_int, c_int64, c_void_p, POINTER(Rows)
        linear, cache, spec, batch, decoder, group = (
            POINTER(kind) for kind in (Linear, Cache, AttentionSpec, Batch, Decoder, Group)
        )
        self.packed_bytes = find("packed_bytes", linear, result=count)
        self.pack = find("pack", threads, linear, count, rows, count)
        self.linear = find("linear", threads, linear, c_int, rows, count, rows)
        self.weight_rows = find("weight_rows", threads, linear, array, count, array)
        self.rms_norm = find("rms_norm", array, count, count, array, c_float, array)
        self.gelu_tanh = find("gelu_tanh", threads, array, count, array)
        self.write_kv = find("write_kv", threads, cache, array, count, rows, rows)
        self.rotate_and_write = find("rotate_and_write", threads, decoder, batch, array, count)
        self.attend = find("attend", threads, cache, spec, batch, rows, count, rows)
        self.decode = find("decode", threads, decoder, group, batch, *(array, count) * 2, array)
        self.warp = find("warp", threads, array, count, count, array)
        self.pick = find("pick", threads, array, count, count, array, array)


_SHARED_ROUTINES: Mapping[str, tuple[Any, ...]] = {  # the result, then the arguments
    "can_run": (c_bool, c_char_p),
    "suits": (c_bool, c_char_p),
    "segment_bytes": (c_int64, c_int64),
    "all_reduce": (c_int, POINTER(Group), c_void_p, c_int64),
    "gather": (c_int, POINTER(Group), c_void_p, c_int64, POINTER(c_int64), c_void_p),
}


@cache
def load_library() -> ctypes.CDLL | None:
    """None if the package was installed without a C compiler."""
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError:
        return None
    for name, (result, *arguments) in _SHARED_ROUTINES.items():
        routine = getattr(library, f"shoal_{name}")
        routine.restype, routine.argtypes = result, arguments
    return library


def runnable_routines() -> dict[str, Routines]:
    """The instruction sets that the compiler built and this processor has, fastest first."""
    library = load_library()
    if library is None:
        return {}
    built = [isa for isa in INSTRUCTION_SETS if hasattr(library, f"shoal_linear_{isa}")]
    runnable = [isa for isa in built if library.shoal_can_run(isa.encode())]
    runnable.sort(key=lambda isa: not library.shoal_suits(isa.encode()))
    return {isa: Routines(library, isa) for isa in runnable}
