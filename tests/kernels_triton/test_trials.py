"""The real kernels pass their own start-up trials, in what the simulated GPU's models leave out."""

from dataclasses import replace

import pytest
import torch

from shoal.engine.sampling.ops import Filter
from shoal.worker.checks import Check, Checks
from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.kv import LeastScales
from shoal.worker.kernels.trials.attention import try_write
from shoal.worker.kernels.trials.judge import Judge, WrongResult
from shoal.worker.kernels.triton.checked import CheckedKernels
from tests.kernels_triton.cases import (
    CODED,
    Contexts,
    Shape,
    blank_cache,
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


def test_a_key_may_round_to_the_next_code_but_no_further(kernels, monkeypatch):
    """Under a checkpoint's scale of 1, the codes above 2 are 2.25 and 2.5."""
    judge = Judge(kernels.device, kernels.dtype)
    monkeypatch.setattr(judge, "normal", lambda *shape: torch.full(shape, 2.0))
    cache = replace(blank_cache(kernels, 1, 1, 16, 4, kv="fp8"), least_scales=LeastScales(1.0, 1.0))

    def try_storing(key):
        def write(keys, *others):
            judge.reference.write_kv(torch.full_like(keys, key), *others)

        try_write(judge, write, *noise(kernels, 2, 1, 1, 16), cache)

    try_storing(2.25)
    with pytest.raises(WrongResult, match="stored keys"):
        try_storing(2.5)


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
