"""Brings Triton's interpreter closer to a GPU."""

import numpy as np


def mend_interpreter(patch):
    _mend_loop_bounds(patch)
    _sum_rows_alike(patch)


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
