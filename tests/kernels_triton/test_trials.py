"""The real kernels pass their own start-up trials, in what the simulated GPU's models leave out."""

import pytest
import torch

from shoal.engine.sampling.ops import Filter
from shoal.worker.checks import Check, Checks
from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.grouped import Grouped
from shoal.worker.kernels.triton.checked import CheckedKernels
from tests.kernels_triton.cases import (
    CODED,
    Contexts,
    Shape,
    latent_arguments,
    noise,
    rotary_arguments,
)
from tests.worker.kernels.mixtures import GATES, RULES, random_mixture
from tests.worker.kernels.recurrences import RecurrentCase


@pytest.fixture
def kernels(device):
    """In the narrowest dtype that the device has."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    return CheckedKernels(device, dtype, False, Checks())


def assert_passed(kernels, *names):
    assert set(kernels._checks.made) == set(map(Check, names))


@pytest.mark.parametrize(
    "shape",
    [
        Shape((2,), 16, window=4096, softcap=30.0, sinks=True, kv="int8"),
        Shape((2,), 24, 4, latent=16, kv="fp8"),
    ],
)
def test_attention_on_rounded_kv(kernels, shape):
    if shape.latent:
        kernels.rotate_and_write_latent(*latent_arguments(kernels, shape, [0, 1]))
    else:
        kernels.rotate_and_write(*rotary_arguments(kernels, shape, [0, 1], normed=True))
    kernels.attend(*Contexts(kernels, shape, [3]).arguments({0: range(3)}))
    assert_passed(kernels, "KV writes", "attention", "split attention")


def test_coded_weights_and_experts(kernels):
    stored = Grouped(kernels.dtype, *CODED["mxfp4"])
    kernels.linear(noise(kernels, 1, 64), kernels.pack(stored.encode(noise(kernels, 5, 64))))
    mixture = random_mixture(kernels, stored, RULES["biased groups"], GATES[2], 32, 32)
    mixture(noise(kernels, 1, 32), [], kernels, Solo())
    assert_passed(
        kernels, "e2m1 products", "float products", "routing", "experts", "sums of experts"
    )


@pytest.mark.parametrize("is_delta", [False, True])
def test_recurrences(kernels, is_delta):
    RecurrentCase(kernels, is_delta, 8, 8).run(kernels, [1])
    assert_passed(kernels, "convolutions", "recurrences")


def test_sampling(kernels):
    kernels.sampling_ops.warp(noise(kernels, 1, 2501).float(), [Filter(top_p=0.5)])
    assert_passed(kernels, "sampling")
