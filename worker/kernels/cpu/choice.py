"""Picks the instruction set, and tries it out before trusting it."""

import logging
from functools import cache

import torch

from shoal.worker.formats.floats import Floats
from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.interface import Matrix
from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.cpu.library import CPU, Routines, runnable_routines

logger = logging.getLogger(__name__)


@cache
def best_routines() -> Routines | None:
    """The same on every processor of one kind, as answers repeat only on the same kernels."""
    choices = runnable_routines()
    for routines in choices.values():
        if multiplies_alike(routines, choices["portable"]):
            return routines
        logger.warning("the %s kernels give wrong answers here, so they are not used", routines.isa)
    return None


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
