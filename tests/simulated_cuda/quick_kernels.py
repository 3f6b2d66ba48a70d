"""Takes the numbers from the reference kernels, as Triton's interpreter is slow.

Triton's launches are still made, checked and counted. An operation that is not named here runs
under the interpreter.
"""

import copy
from functools import wraps

import torch

from shoal.engine.sampling.ops import USUAL_TOP_K, SamplingOps
from shoal.worker.kernels.low_rank.sites import LowRank
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.triton import TritonKernels
from shoal.worker.kernels.triton.routing import sort_with_torch
from shoal.worker.kernels.triton.sampling import TritonSampling
from tests.simulated_cuda.device.graphs import compute_aside
from tests.simulated_cuda.device.launches import without_arithmetic
from tests.simulated_cuda.device.memory import on_host, tensors_in

_OPERATIONS = (
    *("linear", "logits", "activate", "add_rms_norm"),
    *("write_kv", "rotate_and_write", "rotate_and_write_latent", "copy_blocks"),
    *("router_logits", "grouped_linear", "mix"),
    *("gate", "convolve", "recur"),
)


def use_quick_kernels(patch):
    reference = ReferenceKernels(torch.device("cpu"), torch.float32)
    for name in _OPERATIONS:
        _replace(patch, TritonKernels, name, getattr(reference, name))

    def choose(logits, rule):
        return sort_with_torch(reference.choose(logits, rule), rule.routed + rule.shared)

    def choose_all(tokens, count):
        return sort_with_torch(reference.choose_all(tokens, count), count)

    def add_low_rank(out, x, site, slots, experts):
        seen = copy.copy(site)
        seen.changes = {
            slot: [change and LowRank(*map(on_host, change)) for change in changes]
            for slot, changes in site.changes.items()
        }
        reference.add_low_rank(out, x, seen, slots, experts)

    _replace(patch, TritonKernels, "add_low_rank", add_low_rank)
    _replace(patch, TritonKernels, "choose", choose)
    _replace(patch, TritonKernels, "choose_all", choose_all)
    _replace(patch, TritonKernels, "attend_with", reference.attend)
    _replace(patch, TritonSampling, "draw", SamplingOps().draw)
    _replace(patch, TritonSampling, "keep_allowed", SamplingOps().keep_allowed)
    _replace(patch, TritonSampling, "warp", _cut)


def _cut(scores, filters):
    """Temperature and the usual top-k take no kernel of ours, so they have been applied."""
    rest = [f._replace(temperature=1.0, top_k=f.top_k * (f.top_k > USUAL_TOP_K)) for f in filters]
    SamplingOps().warp(scores, rest)


def _replace(patch, owner, name, reference):
    real = getattr(owner, name)

    def fill(output, arguments):
        results = tensors_in(reference(*arguments))
        for target, result in zip(tensors_in(output), results, strict=True):
            target.copy_(result)

    @wraps(real)
    def operation(self, *arguments, **options):
        with without_arithmetic() as skipped:
            output = real(self, *arguments, **options)
        if skipped:
            compute_aside(name, fill, output, arguments)
        return output

    patch.setattr(owner, name, operation)
