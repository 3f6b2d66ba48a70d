"""The `neon` kernels on a machine that is not ARM: each call runs in arm_server.c, under qemu."""

import shutil
import struct
import subprocess
import threading
from functools import partial
from pathlib import Path

import pytest

from shoal.worker.kernels.cpu.library import ffi

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def build_server(build, root, folder):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip("the neon kernels need ARM, or Debian's gcc-aarch64-linux-gnu and qemu-user")
    csrc, target = root / build["C_FOLDER"], folder / "arm_server"
    # A fixed address could be one that Python uses too.
    flags = [*build["C_FLAGS"], *build["ARM_FLAGS"]["neon"], "-DISA=neon", "-O1", "-static-pie"]
    sources = [Path(__file__).with_name("arm_server.c"), *sorted(csrc.glob("*.c"))]
    subprocess.run([COMPILER, *flags, "-I", csrc, *sources, "-lm", "-o", target], check=True)
    return target


class ArmRoutines:
    """Stands in for `Routines`. It runs on one thread, and shares no memory with other ranks."""

    isa = "neon"

    def __init__(self, server):
        self._lock = threading.Lock()
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            self._server = subprocess.Popen(
                [EMULATOR, server, str(memory.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[memory.fileno()],
            )
        for index, (name, field) in enumerate(ffi.typeof("Routines").fields):
            # As a callback, so that cffi converts the arguments as it does for the library.
            call = ffi.callback(field.type, partial(self._call, index, field.type))
            setattr(self, name, call)

    def close(self):
        self._server.communicate()

    def _call(self, index, signature, *arguments):
        integers, real = [], 0.0
        for kind, value in zip(signature.args, arguments, strict=True):
            if kind.cname == "float":
                real = value
            else:  # the count of threads is the only int
                integers.append(1 if kind.cname == "int" else int(ffi.cast("int64_t", value)))
        with self._lock:
            self._server.stdin.write(
                struct.pack("11qd", index, *integers, *[0] * (10 - len(integers)), real)
            )
            (result,) = struct.unpack("q", self._server.stdout.read(8))
        return None if signature.result.cname == "void" else int(ffi.cast(signature.result, result))
