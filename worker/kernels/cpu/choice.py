"""Picks the instruction set, and tries it out before trusting it."""

import logging
from functools import cache

import torch

from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.cpu.library import CPU, Routines, runnable_routines
from shoal.worker.kernels.interface import Quantization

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
    quantizations: tuple[Quantization | None, ...] = (None, "int8")
    for quantization in quantizations:
        tried, known = (CpuKernels(r, torch.bfloat16, 1, quantization) for r in (routines, trusted))
        linear, expected = tried.pack(weight), known.linear(x, known.pack(weight))
        for count in (*range(1, 19), 32, 45, 64):  # every shape of tile
            if not torch.equal(tried.linear(x[:count], linear), expected[:count]):
                return False
    return True
