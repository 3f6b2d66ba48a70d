"""One kernel interface, and the choice among its implementations."""

import logging
import os
from importlib.util import find_spec

import torch

from shoal.engine.errors import SetupError
from shoal.worker.kernels.interface import Kernels, Quantization
from shoal.worker.kernels.reference import ReferenceKernels

logger = logging.getLogger(__name__)


def load_kernels(
    device: torch.device,
    dtype: torch.dtype,
    *,
    threads: int,
    deterministic: bool = False,
    quantization: Quantization | None = None,
) -> Kernels:
    """The fastest kernels that work here, unless SHOAL_KERNELS names others."""
    wanted = os.environ.get("SHOAL_KERNELS", "auto")
    if wanted == "triton" or (wanted == "auto" and device.type == "cuda" and find_spec("triton")):
        from shoal.worker.kernels.triton import TritonKernels

        return TritonKernels(device, dtype, deterministic, quantization)
    return ReferenceKernels(device, dtype, quantization)
