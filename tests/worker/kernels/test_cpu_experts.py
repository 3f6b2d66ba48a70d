from itertools import cycle

import pytest
import torch

from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.floats import Floats
from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.routing import ExpertChoice, RoutingRule
from tests.worker.kernels.cases import DTYPES, Negated, noise, reference
from tests.worker.kernels.mixtures import GATES, RULES, assert_sound_choices, random_mixture


def run(kernels, x, *arguments, **options):
    return random_mixture(kernels, *arguments, **options)(x, [], kernels, Solo())


@pytest.mark.parametrize("form", [*map(Floats, DTYPES), Negated(torch.float32)], ids=str)
def test_every_rule_and_gate_matches_the_reference(routines, form):
    torch.manual_seed(0)
    kernels, x = CpuKernels(routines, form.dtype, 2), noise(45, 40)
    tolerance = max(3e-6, torch.finfo(form.dtype).eps)
    for (name, rule), gate, bias in zip(RULES.items(), cycle(GATES), cycle([True, False])):
        actual, expected = (run(k, x, form, rule, gate, bias=bias) for k in (kernels, reference()))
        assert (actual - expected).norm() < tolerance * expected.norm(), name


def test_ties_and_broken_tokens(routines):
    for rule in RULES.values():
        assert_sound_choices(CpuKernels(routines, torch.float32, 1), rule)


def test_a_token_has_the_same_bits_alone_and_among_several_blocks_of_rows(routines):
    torch.manual_seed(0)
    form, x = Floats(torch.bfloat16), noise(150, 2100)
    one, three = (CpuKernels(routines, form.dtype, threads) for threads in (1, 3))
    mixture = random_mixture(one, form, RoutingRule(3, 1, shared=1), hidden=2100, inner=17)
    together = mixture(x, [], three, Solo())
    for rows in slice(0, 1), slice(70, 77), slice(149, 150):
        assert torch.equal(mixture(x[rows], [], one, Solo()), together[rows])


def test_an_expert_that_does_not_exist_is_an_error(routines):
    kernels = CpuKernels(routines, torch.float32, 1)
    stack = random_mixture(kernels, Floats(torch.float32), RULES["softmax"]).gate_up
    for expert in -1, 5:
        choice = ExpertChoice(torch.tensor([[0, expert]]), torch.ones(1, 2))
        with pytest.raises(IndexError, match="expert"):
            kernels.grouped_linear(noise(1, 40), stack, choice, "silu")
