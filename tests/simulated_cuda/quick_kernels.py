"""Takes the numbers from the reference kernels, as Triton's interpreter is slow.

Triton's launches are still made, checked and counted. An operation that is not named here runs
under the interpreter.
"""

import torch

from shoal.engine.sampling.ops import Filter, SamplingOps
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.triton import TritonKernels
from shoal.worker.kernels.triton.sampling import TritonSampling
from tests.simulated_cuda.device.graphs import compute_aside
from tests.simulated_cuda.device.launches import without_arithmetic
from tests.simulated_cuda.device.memory import tensors_in

_OPERATIONS = (
    *("linear", "logits", "gated_linear", "add_rms_norm"),
    *("write_kv", "rotate_and_write", "rotate_and_write_latent", "attend", "copy_blocks"),
    *("route", "choose_all", "grouped_linear", "mix"),
    *("gate", "convolve", "recur"),
)


def use_quick_kernels(patch):
    reference = ReferenceKernels(torch.device("cpu"), torch.float32)
    for name in _OPERATIONS:
        _replace(patch, TritonKernels, name, getattr(reference, name))
    _replace(patch, TritonSampling, "draw", SamplingOps().draw)
    _replace(patch, TritonSampling, "warp", _cut)


def _cut(scores, filters):
    """Temperature and top-k take no kernel of ours, so they have been applied."""
    SamplingOps().warp(scores, [Filter(top_p=f.top_p, min_p=f.min_p) for f in filters])


def _replace(patch, owner, name, reference):
    real = getattr(owner, name)

    def fill(output, arguments):
        # A choice of experts also has a sorted form, which only Triton's own product reads.
        for target, result in zip(
            tensors_in(output), tensors_in(reference(*arguments)), strict=False
        ):
            target.copy_(result)

    def operation(self, *arguments):
        with without_arithmetic() as skipped:
            output = real(self, *arguments)
        if skipped:
            compute_aside(name, fill, output, arguments)
        return output

    patch.setattr(owner, name, operation)
