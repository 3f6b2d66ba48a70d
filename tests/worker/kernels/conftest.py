import runpy
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from shoal.worker.kernels.cpu.library import (
    INSTRUCTION_SETS,
    Routines,
    open_library,
    runnable_routines,
)

ROOT = Path(__file__).parents[3]
X86_SETS = [isa for isa in INSTRUCTION_SETS if isa != "neon"]  # test_cpu_arm.py has that one


def emulate(isa, folder):
    """Build the kernels of an instruction set that this processor lacks, over emulation.h."""
    if "avx2" not in runnable_routines() or not shutil.which("cc"):
        pytest.skip(f"{isa} can neither run nor be emulated here")
    build = runpy.run_path(ROOT / "setup.py")
    defines = [flag for flag in build["X86_FLAGS"][isa] if flag.startswith("-D")]
    flags = [
        *build["C_FLAGS"],
        *build["AVX2"],
        *defines,
        f"-DISA={isa}",
        "-Og",
        "-Wno-psabi",
        "-shared",
        "-fPIC",
    ]
    if "-mavx512f" in build["X86_FLAGS"][isa]:
        flags.append("-DEMULATE_AVX512")
    header, target = Path(__file__).with_name("emulation.h"), folder / f"{isa}.so"
    sources = sorted((ROOT / build["C_FOLDER"]).glob("*.c"))
    subprocess.run(["cc", *flags, "-include", header, *sources, "-lm", "-o", target], check=True)
    return Routines(open_library(target), isa)


@pytest.fixture(scope="session")
def routines_of(tmp_path_factory):
    @cache
    def routines_of(isa):
        return runnable_routines().get(isa) or emulate(isa, tmp_path_factory.mktemp("isa"))

    return routines_of


@pytest.fixture(scope="session", params=[i for i in X86_SETS if not i.endswith("vnni")])
def routines(request, routines_of):
    """Each instruction set in turn, but for those that only add integer products to another."""
    return routines_of(request.param)


@pytest.fixture(scope="session", params=X86_SETS)
def product_routines(request, routines_of):
    return routines_of(request.param)
