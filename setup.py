"""Maps the four source folders into the `shoal` namespace, and builds the CPU kernels."""

import platform
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from itertools import chain
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

FOLDERS = ["engine", "worker", "cluster", "protos"]

C_FOLDER = "worker/kernels/cpu/csrc"
KERNELS = f"{C_FOLDER}/kernels.c"
# A compiler left to fuse multiplies and adds would make a sum depend on the shape of its tile.
C_FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
AVX512_VNNI = [*AVX512, "-mavx512vnni", "-DUSE_VNNI"]
X86_FLAGS = {
    "avx2": AVX2,
    "avxvnni": [*AVX2, "-mavxvnni", "-DUSE_VNNI"],
    "avx512": AVX512,
    "avx512vnni": AVX512_VNNI,
    "avx512bf16": [*AVX512_VNNI, "-mavx512bf16", "-DUSE_AVX512_BF16"],
    "amx": [*AVX512_VNNI, "-mamx-tile", "-mamx-bf16", "-mamx-int8", "-DUSE_AMX"],
}
ARM_FLAGS = {"neon": ["-march=armv8.2-a+dotprod", "-DUSE_NEON_DOT"]}
FLAGS_BY_MACHINE = {"x86_64": X86_FLAGS, "aarch64": ARM_FLAGS, "arm64": ARM_FLAGS}


class BuildKernels(build_ext):
    """Builds a plain shared library, with the kernels in it once per instruction set."""

    def get_ext_filename(self, fullname):
        # The second dot keeps Python from taking it for a module.
        return str(Path(*fullname.split("."))) + ".cpu.so"

    def build_extension(self, ext):
        wanted = {"portable": []} | FLAGS_BY_MACHINE.get(platform.machine(), {})
        with ThreadPoolExecutor() as pool:
            objects = [
                *chain.from_iterable(pool.map(self.compile_kernels, wanted, wanted.values()))
            ]
        shared = [source for source in ext.sources if source != KERNELS]
        objects += self.compiler.compile(shared, self.build_temp, extra_postargs=C_FLAGS)
        target = self.get_ext_fullpath(ext.name)
        self.compiler.link_shared_object(objects, target, libraries=["m", "pthread"])

    def compile_kernels(self, isa, flags):
        try:
            flags = [*C_FLAGS, *flags, f"-DISA={isa}"]
            return self.compiler.compile(
                [KERNELS], f"{self.build_temp}/{isa}", extra_postargs=flags
            )
        except CompileError:
            if isa == "portable":
                raise
            self.warn(f"this compiler cannot build the {isa} kernels")
            return []


if __name__ == "__main__":
    setup(
        package_dir={f"shoal.{folder}": folder for folder in FOLDERS},
        packages=[
            f"shoal.{package}"
            for package in find_packages(include=[*FOLDERS, *(f"{name}.*" for name in FOLDERS)])
        ],
        package_data={"": ["py.typed", "*.pyi", "*.proto", "csrc/api.h"]},
        include_package_data=False,
        ext_modules=[
            Extension(
                "shoal.worker.kernels.cpu.libshoal",
                sources=sorted(glob(f"{C_FOLDER}/*.c")),
                depends=sorted(glob(f"{C_FOLDER}/*.h")),
                optional=True,  # without a compiler, Shoal runs on torch
            )
        ],
        cmdclass={"build_ext": BuildKernels},
    )
