from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from shoal.worker.formats.floats import Floats
from shoal.worker.formats.int8 import Int8
from shoal.worker.kernels.cpu.kernels import CpuKernels
from tests.worker.kernels.cases import DTYPES, Negated, noise, reference

FORMATS = [*map(Floats, DTYPES), Negated(torch.bfloat16)]
SHAPES = [(1, 1, 1), (3, 33, 7), (13, 95, 130), (40, 64, 64), (5, 1100, 31)]  # rows, out, in
SHAPES += [(0, 8, 8), (4, 9, 0), (4, 0, 9)]

each_format = pytest.mark.parametrize("form", FORMATS, ids=str)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@each_format
def test_products_match_the_reference(routines, form):
    both = CpuKernels(routines, form.dtype, 2), reference()
    for rows, outputs, inputs in SHAPES:
        gate, up = map(form.encode, noise(2, outputs, inputs))
        x, bias = noise(rows, inputs + 3)[:, 3:], noise(2 * outputs, dtype=form.dtype)
        assert_close(*(k.linear(x, k.pack(up, bias[:outputs])) for k in both), atol=1e-4, rtol=0)
        for activation in "silu", "gelu_tanh":
            results = (k.gated_linear(x, k.pack_gated(gate, up, bias), activation) for k in both)
            assert_close(*results, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gelu_matches_the_reference(routines, dtype):
    for shape in (0, 4), (3, 5), (1, 7, 1301):
        x = (8 * torch.randn(shape)).to(dtype).mT
        assert_close(CpuKernels(routines, dtype, 2).gelu_tanh(x), reference().gelu_tanh(x))


def test_the_soft_cap_matches_the_reference(routines):
    for shape in (0, 4), (3, 5), (2, 9001):
        x = 40 * torch.randn(shape)
        capped = CpuKernels(routines, torch.float32, 2).soft_cap(x.clone(), 30)
        assert_close(capped, reference().soft_cap(x, 30))


@each_format
def test_rows_of_a_weight_come_back_exactly(routines, form):
    both = CpuKernels(routines, form.dtype, 2), reference()
    weight, rows = form.encode(noise(1100, 37)), torch.randint(1100, (50,), dtype=torch.int32)
    assert torch.equal(*(k.weight_rows(k.pack(weight), rows) for k in both))
    for row in (-1, 1100) if type(form) in CpuKernels.formats else ():
        with pytest.raises(IndexError):
            both[0].weight_rows(both[0].pack(weight), torch.tensor([row]))


@pytest.mark.parametrize("form", FORMATS[:-1], ids=str)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(routines, form):
    alone, crowded = (CpuKernels(routines, form.dtype, threads) for threads in (1, 3))
    linear, x = alone.pack(form.encode(torch.randn(70, 2100))), torch.randn(130, 2100)
    expected = crowded.linear(x, linear)
    for count in (*range(1, 14), 17, 33):
        assert torch.equal(alone.linear(x[count : 2 * count], linear), expected[count : 2 * count])


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_narrow_number_is_read_and_rounded_as_torch_does(routines, dtype):
    kernels = CpuKernels(routines, dtype, 1)
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    if dtype == torch.bfloat16:
        x = x[~(x.abs() < 1e-30)][:, None]  # processors may flush denormal numbers to zero
    factors = torch.tensor([[1.0], [1.5], [0.37]], dtype=dtype)
    expected = (x.float() * factors.float().T).to(dtype)
    assert_close(
        kernels.linear(x, kernels.pack(Floats(dtype).encode(factors))),
        expected,
        atol=0,
        rtol=0,
        equal_nan=True,
    )


def test_int8_halves_the_weight_and_stays_close(routines):
    weight, x = noise(960, 2048), noise(4, 2048)
    kernels = CpuKernels(routines, torch.bfloat16, 1)
    whole, half = (kernels.pack(kind(torch.bfloat16).encode(weight)) for kind in (Floats, Int8))
    assert half.weight.nbytes < 0.55 * whole.weight.nbytes
    exact, rounded = (kernels.linear(x, linear) for linear in (whole, half))
    assert 0 < (exact - rounded).norm() < 0.015 * exact.norm()


def test_several_callers_share_the_threads(routines):
    def call_often(threads):
        kernels = CpuKernels(routines, torch.float32, threads)
        linear = kernels.pack(Floats(torch.float32).encode(weight))
        return all(torch.equal(kernels.linear(x, linear), x @ weight.T) for _ in range(100))

    weight, x = torch.randint(-9, 9, (300, 40)).float(), torch.randint(-9, 9, (20, 40)).float()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(call_often, [2, 3, 5]))
