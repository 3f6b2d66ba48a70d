"""Picks the instruction set, and tries it out before trusting it."""

from collections.abc import Collection
from functools import cache, partial

import torch

from shoal.worker.checks import Checks
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.interface import Matrix
from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.cpu.library import CPU, Routines, runnable_routines


def best_routines(checks: Checks, without: Collection[str] = ()) -> Routines | None:
    """The same on every processor of one kind, as answers repeat only on the same kernels."""
    choices = runnable_routines()
    names = [f"cpu-{isa}" for isa in choices]
    for isa, name, simpler in zip(choices, names, [*names[1:], "plain torch"], strict=True):
        if name not in without and checks.passes(name, partial(_try_products, isa), simpler):
            return choices[isa]
    return None


@cache
def _try_products(isa: str) -> None:
    choices = runnable_routines()
    if not multiplies_alike(choices[isa], choices["portable"]):
        raise ArithmeticError("its products give wrong answers on this processor")


def multiplies_alike(routines: Routines, trusted: Routines) -> bool:
    """Products are where instruction sets differ. With small integers they must agree exactly."""
    random = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (70, 100), generator=random, dtype=torch.uint8, device=CPU)
    x = torch.randint(-8, 9, (64, 100), generator=random, dtype=torch.float32, device=CPU)
    x[:, ::16], x[:, 1::16] = 127, 0  # so that rounding changes nothing
    ones = x.new_ones(len(codes))
    matrices = [
        Floats(torch.bfloat16).encode(codes),
        Matrix(Grouped(torch.bfloat16, "int8"), (codes, ones), 100),
        Matrix(Grouped(torch.bfloat16, "int4"), (codes[:, :50], ones), 100),
        Matrix(Grouped(torch.bfloat16, "e2m1"), (codes[:, :50], ones), 100),
    ]
    tried, known = (CpuKernels(each, torch.bfloat16, 1) for each in (routines, trusted))
    for matrix in matrices:
        linear, expected = tried.pack(matrix), known.linear(x, known.pack(matrix))
        for count in (*range(1, 19), 32, 45, 64):  # every shape of tile
            if not torch.equal(tried.linear(x[:count], linear), expected[:count]):
                return False
    return True
