"""Picks the instruction set, and tries it out before trusting it."""

import logging
from functools import cache

import torch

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
    weight = torch.randint(-127, 128, (70, 100), generator=random, dtype=torch.float32, device=CPU)
    x = torch.randint(-8, 9, (64, 100), generator=random, dtype=torch.float32, device=CPU)
    tried, known = (CpuKernels(each, torch.bfloat16, 1) for each in (routines, trusted))
    for kind in CpuKernels.formats:
        matrix = kind(torch.bfloat16).encode(weight)
        linear, expected = tried.pack(matrix), known.linear(x, known.pack(matrix))
        for count in (*range(1, 19), 32, 45, 64):  # every shape of tile
            if not torch.equal(tried.linear(x[:count], linear), expected[:count]):
                return False
    return True
