"""These tests run under Triton's interpreter (`make test-kernels`) or on a GPU (`make test-gpu`).

Triton chooses between the two when it is imported, so one process cannot do both.
"""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch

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
        _mend_loop_bounds(patch)
        _sum_rows_alike(patch)
        yield torch.device("cpu")


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request, device):
    if request.param == "bfloat16" and device.type == "cpu":
        pytest.skip("the interpreter cannot compute in bfloat16")
    torch.manual_seed(0)
    return getattr(torch, request.param)


def _mend_loop_bounds(patch):
    """Triton 3.6's interpreter calls int() on an array of one element, which numpy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6"):
        return
    original = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    patch.setattr(interpreter, "_patch_lang_tensor", mended)


def _sum_rows_alike(patch):
    """A GPU sums every row of a dot product in one order. The interpreter's BLAS may not."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(self, a, b, addend, *_):
        left, right = (np.ascontiguousarray(x.data, addend.data.dtype) for x in (a, b))
        return TensorHandle(np.einsum("ik,kj", left, right) + addend.data, addend.dtype.scalar)

    patch.setattr(InterpreterBuilder, "create_dot", create_dot)
