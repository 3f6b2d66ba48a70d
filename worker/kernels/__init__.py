"""One kernel interface, and the choice among its implementations."""

import logging
import os
from collections.abc import Collection
from importlib.util import find_spec

import torch

from shoal.engine.errors import SetupError
from shoal.worker.checks import Checks
from shoal.worker.kernels.interface import Kernels
from shoal.worker.kernels.reference import ReferenceKernels

logger = logging.getLogger(__name__)


def load_kernels(
    device: torch.device,
    dtype: torch.dtype,
    *,
    threads: int,
    deterministic: bool = False,
    checks: Checks | None = None,
    without: Collection[str] = (),
) -> Kernels:
    """The fastest kernels that work here, unless SHOAL_KERNELS names others, which go untried.

    The parts whose checks are named in `without` are replaced. A CPU's kernels are checked now, and
    a GPU's as each is first used.
    """
    # Imported late: the CPU kernels use the collective, which uses this package's C library.
    from shoal.worker.kernels.cpu.choice import best_routines
    from shoal.worker.kernels.cpu.kernels import CpuKernels
    from shoal.worker.kernels.cpu.library import runnable_routines

    checks = Checks() if checks is None else checks
    wanted = os.environ.get("SHOAL_KERNELS") or "auto"
    cure: str | None = "a C compiler, then reinstall shoal-serve"
    if wanted == "auto" and device.type == "cuda":
        cure = _triton_lacks(device)
    if cure is None:
        from shoal.worker.kernels.triton.checked import CheckedKernels

        kernels = CheckedKernels(device, dtype, deterministic, checks)
        kernels.do_without(without)
        return kernels
    if wanted == "triton":
        from shoal.worker.kernels.triton import TritonKernels

        return TritonKernels(device, dtype, deterministic)

    tuned = runnable_routines() if device.type == "cpu" else {}
    if wanted in tuned:
        return CpuKernels(tuned[wanted], dtype, threads)
    if wanted == "auto" and tuned and (routines := best_routines(checks, without)):
        return CpuKernels(routines, dtype, threads)
    if wanted == "auto":
        logger.warning("running on plain torch, which is slow; for tuned kernels install %s", cure)
    elif wanted != "reference":
        choices = ", ".join(["auto", *tuned, "triton", "reference"])
        raise SetupError(f"SHOAL_KERNELS={wanted!r} cannot run here; choose from {choices}")
    return ReferenceKernels(device, dtype)


def _triton_lacks(device: torch.device) -> str | None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "a GPU of compute capability 8.0 or later"
    if not find_spec("triton"):
        return "triton"
    import triton

    try:  # its first use builds a Python extension
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        return f"a C compiler and Python's headers, which Triton needs at run time ({cause})"
    return None
