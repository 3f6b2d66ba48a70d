from itertools import cycle

import pytest
import torch

from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.int8 import Int8
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.routing import RoutingRule
from shoal.worker.kernels.triton import TritonKernels, routing
from tests.kernels_triton.cases import assert_close, noise
from tests.worker.kernels.cases import Negated
from tests.worker.kernels.mixtures import GATES, RULES, assert_sound_choices, random_mixture

CASES = [*zip(RULES, cycle(GATES), cycle([Floats, Int8, Floats, Negated]), cycle([True, False]))]


def assert_matches_reference(kernels, tokens, *arguments, **options):
    mixture = random_mixture(kernels, *arguments, **options)
    x, reference = (
        noise(kernels, tokens, mixture.router.in_features),
        ReferenceKernels(kernels.device, kernels.dtype),
    )
    assert_close(mixture(x, [], kernels, Solo()), mixture(x, [], reference, Solo()))


@pytest.mark.parametrize(("rule", "gate", "kind", "bias"), CASES, ids=list(RULES))
def test_every_rule_gate_and_format(device, dtype, rule, gate, kind, bias):
    kernels = TritonKernels(device, dtype)
    assert_matches_reference(kernels, 2, kind(dtype), RULES[rule], gate, bias=bias)


def test_several_tiles_along_every_axis(device, dtype, monkeypatch):
    monkeypatch.setattr(routing, "SORT_CHUNK", 64)
    rule, sizes = RoutingRule(3, 1, shared=1), {"hidden": 130, "inner": 70, "bias": True}
    assert_matches_reference(TritonKernels(device, dtype), 67, Int8(dtype), rule, **sizes)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
@pytest.mark.parametrize("rule", ["every expert", "biased groups", "plain groups"])
def test_ties_and_broken_tokens(device, rule):
    assert_sound_choices(TritonKernels(device, torch.float32), RULES[rule])


def test_a_deterministic_token_has_the_same_bits_alone_and_in_a_crowd(device, dtype):
    kernels = TritonKernels(device, dtype, deterministic=True)
    mixture, x = (
        random_mixture(kernels, Floats(dtype), RULES["every expert"]),
        noise(kernels, 19, 40),
    )
    assert torch.equal(mixture(x[-1:], [], kernels, Solo()), mixture(x, [], kernels, Solo())[-1:])
