import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from shoal.worker.kernels.cpu.library import (
    INSTRUCTION_SETS,
    Routines,
    open_library,
    runnable_routines,
)

ROOT = Path(__file__).parents[3]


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
    header, target = Path(__file__).with_name("emulation.h"), folder / f"{isa}.so"
    sources = sorted((ROOT / build["C_FOLDER"]).glob("*.c"))
    subprocess.run(["cc", *flags, "-include", header, *sources, "-lm", "-o", target], check=True)
    return Routines(open_library(target), isa)


@pytest.fixture(scope="session", params=INSTRUCTION_SETS)
def routines(request, tmp_path_factory):
    """Each instruction set in turn."""
    runnable = runnable_routines()
    return runnable.get(request.param) or emulate(request.param, tmp_path_factory.mktemp("isa"))
