"""What a bug report needs to know of a machine, and nothing that names it or its owner."""

import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from shoal.engine.cache.memory_plan import format_size
from shoal.worker.devices.availability import cuda_failure
from shoal.worker.devices.host import host_cores, host_memory
from shoal.worker.ranks.choices import installed

_PACKAGES = ("shoal-serve", "torch", "transformers", "triton", "ray")
# By name, as other variables with these prefixes hold keys and addresses.
_VARIABLES = (
    *("SHOAL_KERNELS", "SHOAL_CUDA_GRAPHS", "SHOAL_ONE_SHOT_SUM", "SHOAL_THREADS"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"),
)


def describe_machine() -> Iterator[str]:
    yield "Versions: " + ", ".join(f"{name} {installed(name)}" for name in _PACKAGES)
    yield f"System: Python {platform.python_version()} on {platform.platform()}"
    total, available = map(format_size, host_memory())
    yield f"CPU: {_processor()}, {host_cores()} cores; {available} of {total} free"
    if failure := cuda_failure():
        yield f"GPU: none ({failure})"
    else:
        yield f"CUDA: {torch.version.cuda}, driver {_driver()}"
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            size = format_size(gpu.total_memory)
            yield f"GPU {index}: {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {size}"
    if variables := [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]:
        yield f"Variables: {' '.join(variables)}"


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, timeout=30).partition("\n")[0]
    return "unknown"
