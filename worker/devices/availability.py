"""Whether this machine's torch can use a GPU, and if not, why."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

from shoal.engine.errors import SetupError

logger = logging.getLogger("shoal")

_PROBE_S = 300


def cuda_failure() -> str | None:
    import torch

    if torch.cuda.is_available():
        return None
    try:
        torch.cuda.init()  # unlike the question above, this gives the reason
    except (AssertionError, RuntimeError) as error:
        return f"torch {torch.__version__} says: {' '.join(str(error).split())[:300]}"
    return f"torch {torch.__version__} sees no GPU"


def require_cuda() -> None:
    if failure := cuda_failure():
        raise SetupError(
            f"the model is to run on GPUs, but CUDA failed ({failure}); install a build of torch "
            "that suits the driver, or use --device cpu"
        )


def best_device() -> Literal["cpu", "cuda"]:
    """What `auto` means in this process."""
    failure = cuda_failure()
    if failure and has_gpu_hardware():
        logger.warning("running on the CPU, though this machine has a GPU: %s", failure)
    return "cpu" if failure else "cuda"


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable) != "0"


def has_gpu_hardware() -> bool:
    return gpus_on_host() > 0


def gpus_on_host() -> int:
    return len([*Path("/dev").glob("nvidia[0-9]*")])


def cuda_failure_in_child() -> str | None:
    """For a process that runs no model, and so should hold neither torch nor a GPU's memory."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__], capture_output=True, text=True, timeout=_PROBE_S
        )
    except subprocess.TimeoutExpired:
        return f"torch did not start it within {_PROBE_S} s"
    last_words = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
    return last_words[-1] if child.returncode else None


def _run_one_kernel() -> str | None:
    """A build of torch may find a GPU and have no code for it."""
    import torch

    try:
        torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError as error:
        return f"torch {torch.__version__} says: {str(error).splitlines()[0][:300]}"
    return None


if __name__ == "__main__":
    sys.exit(cuda_failure() or _run_one_kernel())
