"""These tests run under Triton's interpreter (`make test-kernels`) or on a GPU (`make test-gpu`).

Triton chooses between the two when it is imported, so one process cannot do both.
"""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from tests.kernels_triton.interpreter import mend_interpreter

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]


@pytest.fixture(
    scope="session", params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    if request.param == "cuda":
        if INTERPRETED or not torch.cuda.is_available():
            pytest.skip("needs a GPU; see make test-gpu")
        yield torch.device("cuda", 0)
        return
    if not INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1; see make test-kernels")
    with pytest.MonkeyPatch.context() as patch, np.errstate(over="ignore"):
        mend_interpreter(patch)
        yield torch.device("cpu")


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request, device):
    if request.param == "bfloat16" and device.type == "cpu":
        pytest.skip("the interpreter cannot compute in bfloat16")
    torch.manual_seed(0)
    return getattr(torch, request.param)
