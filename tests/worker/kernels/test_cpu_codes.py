"""Products with quantized weights."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from shoal.worker.collectives.interface import Solo
from shoal.worker.formats.grouped import Grouped
from shoal.worker.formats.int8 import Int8
from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.cpu.packing import PackedLinear
from tests.worker.kernels.cases import noise, reference
from tests.worker.kernels.mixtures import RULES, random_mixture

FORMATS = [
    Int8(torch.bfloat16),
    *(
        Grouped(torch.bfloat16, *arguments)
        for arguments in [
            ("int8", 48, "bfloat16", True),
            ("int8", 128, "float32"),
            ("int4", None),
            ("int4", 32),
            ("int4", 16, "float32", True),
            ("int4", 128, "float16", True),
            ("e2m1", 32, "e8m0"),
            ("e2m1", 16, "e4m3"),
            ("e4m3", None),
            ("e4m3", 128, "float32"),
        ]
    ),
]
SHAPES = [
    (1, 1, 1),
    (2, 33, 7),
    (13, 95, 130),
    (40, 64, 192),
    (0, 8, 8),
    (4, 0, 9),
]  # rows, out, in

each_format = pytest.mark.parametrize("form", FORMATS, ids=str)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def random_matrix(form, outputs, inputs):
    matrix = form.encode(noise(outputs, inputs))
    if getattr(form, "has_zeros", False):
        matrix.parts[3].random_(2 * form.middle)
    return matrix


def on_the_grid(rows, inputs):
    """Activations that rounding leaves as they are."""
    x = torch.randint(-63, 64, (rows, inputs)).float()
    x[:, ::16], x[:, 1::16] = 127, 0
    return x / 128


def error(kernels, matrix, x):
    """Of each row, as a share of its size."""
    actual, expected = (k.linear(x, k.pack(matrix)) for k in (kernels, reference()))
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_products_match_the_reference(product_routines, form, dtype):
    both = CpuKernels(product_routines, dtype, 2), reference()
    for rows, outputs, inputs in SHAPES:
        gate, up = (random_matrix(form, outputs, inputs) for _ in range(2))
        x = torch.randn(rows, inputs) if dtype == torch.float32 else on_the_grid(rows, inputs)
        bias = noise(2 * outputs)
        assert isinstance(both[0].pack(up), PackedLinear)
        assert_close(*(k.linear(x, k.pack(up, bias[:outputs])) for k in both), atol=2e-4, rtol=0)
        results = (k.gated_linear(x, k.pack_gated(gate, up, bias), "silu") for k in both)
        assert_close(*results, atol=2e-3, rtol=1e-4)


@each_format
def test_the_largest_sums_do_not_overflow(product_routines, form):
    signs = torch.tensor([[1.0], [-1.0]])
    matrix, x = form.encode(signs.repeat(1, 256)), signs.repeat(4, 256)
    assert error(CpuKernels(product_routines, form.dtype, 1), matrix, x).max() < 0.01


@each_format
def test_a_row_does_not_depend_on_its_batch_the_threads_or_the_other_outputs(
    product_routines, form
):
    alone, crowded = (CpuKernels(product_routines, form.dtype, threads) for threads in (1, 3))
    matrix, x = random_matrix(form, 70, 300), torch.randn(70, 300) ** 5
    expected, some = crowded.linear(x, crowded.pack(matrix)), alone.pack(matrix.rows(slice(9, 50)))
    for count in (*range(1, 14), 17, 33):
        rows = slice(count, 2 * count)
        assert torch.equal(alone.linear(x[rows], some), expected[rows, 9:50])


@pytest.mark.parametrize("form", FORMATS[:-2], ids=str)
def test_rounding_costs_little_even_beside_outliers(product_routines, form):
    kernels = CpuKernels(product_routines, form.dtype, 1)
    weight, x = noise(64, 512), torch.randn(9, 512)
    weight[:, [5, 300]] = 0  # so that the outliers do not hide what happens to their neighbours
    x[1:5, 5], x[3:7, 300] = 3000, -2000
    errors = error(kernels, form.encode(weight), x)
    assert errors.max() < 0.02
    assert product_routines.isa == "portable" or errors[0] > 1e-3, "nothing was rounded"
    assert error(kernels, random_matrix(form, 64, 512), x)[1:7].max() < 1e-3


def test_broken_activations_stay_broken_and_in_their_rows(product_routines):
    kernels, x = CpuKernels(product_routines, torch.bfloat16, 1), torch.zeros(4, 100)
    x[1, 70], x[2, 3], x[3] = torch.nan, torch.inf, 1e-38
    for form in FORMATS:
        out = kernels.linear(x.bfloat16(), kernels.pack(random_matrix(form, 40, 100)))
        assert not out[1:3].isfinite().any()
        assert not out[0].any()
        assert out[3].isfinite().all()


@each_format
def test_rows_come_back_exactly_from_their_packed_size(product_routines, form):
    both = CpuKernels(product_routines, form.dtype, 2), reference()
    matrix, rows = random_matrix(form, 1056, 768), torch.randint(1056, (9,))
    packed = both[0].pack(matrix)
    assert torch.equal(both[0].weight_rows(packed, rows), matrix.rows(rows).decode(torch.float32))
    held = sum(part.nbytes for part in (packed.weight, packed.scale, *packed.of_groups))
    assert held < form.num_bytes(1056, 768) + 16 * 9000  # each plane ends on a page of its own


@each_format
def test_experts_match_the_reference(product_routines, form):
    x = noise(45, 40)
    for dtype, tolerance in (torch.float32, 1e-5), (torch.bfloat16, 0.03):
        both = CpuKernels(product_routines, dtype, 2), reference()
        own, rule = replace(form, dtype=dtype), RULES["weighed inputs"]
        mixtures = [random_mixture(k, own, rule, bias=True) for k in both]
        assert isinstance(mixtures[0].down.linear, PackedLinear)
        actual, expected = (m(x, [], k, Solo()) for m, k in zip(mixtures, both, strict=True))
        assert (actual - expected).norm() < tolerance * expected.norm()


def test_other_groups_are_decoded_in_torch(product_routines):
    kernels = CpuKernels(product_routines, torch.bfloat16, 1)
    matrix = random_matrix(Grouped(torch.bfloat16, "int4", 24), 9, 100)
    assert not kernels.has_kernel(matrix)
    assert error(kernels, matrix, noise(3, 100)).max() < 1e-6
