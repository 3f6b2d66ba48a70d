from dataclasses import replace
from functools import partial

import pytest
import torch

from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.floats import Floats
from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.int8 import Int8
from shoal.worker.formats.interface import Piece, join, patched
from shoal.worker.kernels.bodies import Attention, Merge, Mlp, SharedBeside, SpanningNorm
from shoal.worker.kernels.cpu.fused_pass import FusedPass
from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.interface import Decoder, Kernels, Sublayer
from shoal.worker.kernels.operands import AttentionSpec, Norm, Rotation, num_factors
from tests.worker.kernels.cases import DTYPES, Negated, Pages, in_steps, ints, noise, reference
from tests.worker.kernels.mixtures import GATES, RULES, random_mixture

HIDDEN, INNER, DIM, LENGTHS = 72, 100, 20, [90, 1, 33]


def random_decoder(kernels, pages, form):
    """Every option of every sublayer is on somewhere, and off somewhere."""

    def bias(width):
        return noise(width, dtype=form.dtype) / 8

    def matrix(*shape):
        return form.encode(noise(*shape) / 8)

    def norm(width=HIDDEN):
        return Norm(noise(width), 1e-5)

    def merge(inputs, bias=None):
        return Merge(kernels.pack(matrix(HIDDEN, inputs), bias), ([inputs], [HIDDEN]))

    def table(width):
        angles = 6 * torch.rand(max(LENGTHS), width // 2)
        return torch.cat([angles.cos(), angles.sin()], 1)

    def attention(rotation, window=None, spanning=()):
        spec = AttentionSpec(ints([0, 0, 0, 1, 1]), DIM, DIM**-0.5, window)
        qkv, cache = (
            kernels.pack(matrix(9 * DIM, HIDDEN), bias(9 * DIM)),
            pages.cache(2, DIM, form.dtype),
        )
        return Attention(qkv, spanning, rotation, spec, cache, 0, merge(5 * DIM))

    def mlp(activation):
        gate_up = kernels.pack_gated(matrix(INNER, HIDDEN), matrix(INNER, HIDDEN))
        return Mlp(gate_up, activation, merge(INNER, bias(HIDDEN)))

    def mixture(rule, gate, **changes):
        """Every expert is chosen, so that rounding cannot change which."""
        rule = replace(RULES[rule], chosen=RULES[rule].routed)
        return replace(random_mixture(kernels, form, rule, gate, HIDDEN, 12, bias=True), **changes)

    torch.manual_seed(0)
    places = ((5 * DIM, 0), (2 * DIM, 5 * DIM))
    spanning = [SpanningNorm(norm(width), [width], range(width), at) for width, at in places]
    sublayers = [
        Sublayer(norm(), attention(Rotation(None, None, table(DIM)))),
        Sublayer(norm(), mlp("silu"), gain=0.3),
        Sublayer(None, mixture("every expert", GATES[1], norms=(norm(), norm())), norm(), 0.2),
        Sublayer(None, attention(Rotation(None, None, None, (7, 0.1)), spanning=spanning), norm()),
        Sublayer(norm(), attention(Rotation(norm(DIM), norm(DIM), table(12)), 24)),
        Sublayer(norm(), mlp("gelu_tanh"), norm(), 0.5),
        Sublayer(None, mixture("every expert", GATES[2])),
        Sublayer(norm(), mixture("weighed inputs", GATES[0])),
    ]
    return Decoder(sublayers, norm())


def patched_decoder(kernels, pages):
    """Weights of several formats and orders, and shared experts that are not stacked."""
    forms = [
        Floats(torch.bfloat16),
        Grouped(torch.bfloat16, "e4m3"),
        Grouped(torch.bfloat16, "int4", 32),
    ]

    def matrix(outputs, inputs):
        parts = zip(forms, (noise(outputs, inputs) / 8).tensor_split(3), strict=True)
        orders = [torch.randperm(inputs), None, torch.randperm(inputs)]
        return patched(map(Piece, [form.encode(rows) for form, rows in parts], orders), inputs)

    def beside(activation, gate):
        both = [matrix(INNER, HIDDEN) for _ in range(num_factors(activation))]
        down = Merge(kernels.pack(matrix(HIDDEN, INNER), noise(HIDDEN)), ([INNER], [HIDDEN]))
        experts = random_mixture(kernels, forms[2], RULES["softmax"], hidden=HIDDEN)
        return SharedBeside(experts, Mlp(kernels.pack(join(both)), activation, down), gate)

    decoder = random_decoder(kernels, pages, forms[0])
    first, norm = decoder.sublayers[0], decoder.final_norm
    attention = replace(first.body, qkv=kernels.pack(matrix(9 * DIM, HIDDEN)))
    gate = kernels.pack(forms[0].encode(noise(1, HIDDEN) / 8))
    bodies = [beside("silu", gate), attention, beside("relu2", None)]
    return Decoder([Sublayer(norm, body) for body in bodies], norm)


def run(kernels, form, chunk=40, block_size=16, bind=None, scored=slice(None)):
    pages = Pages(LENGTHS, block_size)
    forward = (bind or type(kernels).bind)(kernels, random_decoder(kernels, pages, form), Solo())
    assert isinstance(forward, FusedPass) == (bind is None and type(form) in kernels.formats)

    def compute(rows, batch):
        wanted, states = ints(range(len(rows))[scored]), torch.full_like(rows, torch.nan)
        states[wanted] = forward(rows, [batch], wanted)
        return states

    return in_steps(pages, chunk, [noise(length, HIDDEN) for length in LENGTHS], compute)


@pytest.mark.parametrize("form", [*map(Floats, DTYPES), Negated(torch.float32)], ids=str)
def test_a_pass_matches_the_reference(routines, form):
    actual, expected = run(CpuKernels(routines, form.dtype, 2), form), run(reference(), form)
    tolerance = max(3e-6, 2 * torch.finfo(form.dtype).eps)
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("kind", [Floats, Int8, partial(Grouped, code="int4", group=32)])
def test_every_way_through_the_decoder_gives_the_same_bits(routines, kind):
    def states(threads, **way):
        kernels = CpuKernels(routines, torch.bfloat16, threads)
        return run(kernels, kind(torch.bfloat16), **way)

    expected = states(1)
    assert torch.equal(states(2, chunk=1), expected)
    assert torch.equal(states(3, chunk=90, block_size=4), expected)
    assert torch.equal(states(2, bind=Kernels.bind), expected)  # one call per operation
    some = states(2, chunk=7, scored=slice(9, None, 4))  # some steps score nothing
    scored = ~some.isnan()
    assert 0 < scored.sum() < expected.numel()
    assert torch.equal(some[scored], expected[scored])


def test_patchworks_and_shared_experts_run_in_the_one_call(routines):
    kernels, pages = CpuKernels(routines, torch.bfloat16, 2), Pages([20], 16)
    decoder, batch = patched_decoder(kernels, pages), pages.batch({0: range(20)})
    fused, x = kernels.bind(decoder, Solo()), noise(20, HIDDEN)
    assert isinstance(fused, FusedPass)
    both = fused, Kernels.bind(kernels, decoder, Solo())
    assert torch.equal(*(forward(x.clone(), [batch], ints([3, 19])) for forward in both))
