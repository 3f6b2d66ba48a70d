import os
import runpy
import shutil
import subprocess
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import pytest

from shoal.worker.kernels.cpu.library import (
    INSTRUCTION_SETS,
    Routines,
    open_library,
    runnable_routines,
)
from tests.worker.kernels.arm_bridge import ArmRoutines, build_server

ROOT = Path(__file__).parents[3]
BUILD = runpy.run_path(ROOT / "setup.py")


def emulate(isa, folder):
    """Build the kernels of an instruction set that this processor lacks, over emulation.h."""
    if "avx2" not in runnable_routines() or not shutil.which("cc"):
        pytest.skip(f"{isa} can neither run nor be emulated here")
    defines = [flag for flag in BUILD["X86_FLAGS"][isa] if flag.startswith("-D")]
    flags = [
        *BUILD["C_FLAGS"],
        *BUILD["AVX2"],
        *defines,
        f"-DISA={isa}",
        "-Og",
        "-Wno-psabi",
        "-shared",
        "-fPIC",
    ]
    if "-mavx512f" in BUILD["X86_FLAGS"][isa]:
        flags.append("-DEMULATE_AVX512")
    header, target = Path(__file__).with_name("emulation.h"), folder / f"{isa}.so"
    sources = sorted((ROOT / BUILD["C_FOLDER"]).glob("*.c"))
    subprocess.run(["cc", *flags, "-include", header, *sources, "-lm", "-o", target], check=True)
    return Routines(open_library(target), isa)


@pytest.fixture(scope="session")
def routines_of(tmp_path_factory):
    @cache
    def routines_of(isa):
        if isa in runnable_routines():
            return runnable_routines()[isa]
        folder = tmp_path_factory.mktemp("isa")
        if isa == "neon":
            return servers.enter_context(closing(ArmRoutines(build_server(BUILD, ROOT, folder))))
        return emulate(isa, folder)

    with ExitStack() as servers:
        yield routines_of


def is_tested_whole(isa):
    """The VNNI sets only add integer products to others, and qemu is slow."""
    if isa == "neon":
        return isa in runnable_routines() or bool(os.environ.get("SHOAL_TEST_ARM"))
    return not isa.endswith("vnni")


@pytest.fixture(scope="session", params=[*filter(is_tested_whole, INSTRUCTION_SETS)])
def routines(request, routines_of):
    """Each instruction set in turn."""
    return routines_of(request.param)


@pytest.fixture(scope="session", params=INSTRUCTION_SETS)
def product_routines(request, routines_of):
    """Every one of them, for products with quantized weights."""
    return routines_of(request.param)
