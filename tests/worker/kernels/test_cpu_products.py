from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from shoal.worker.kernels.cpu.kernels import CpuKernels
from tests.worker.kernels.cases import DTYPES, noise, reference

WEIGHTS = [*((dtype, None) for dtype in DTYPES), (torch.bfloat16, "int8")]
SHAPES = [(1, 1, 1), (3, 33, 7), (13, 95, 130), (40, 64, 64), (5, 1100, 31)]  # rows, out, in
SHAPES += [(0, 8, 8), (4, 9, 0), (4, 0, 9)]

each_weight = pytest.mark.parametrize(("dtype", "quantization"), WEIGHTS)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@each_weight
def test_products_match_the_reference(routines, dtype, quantization):
    both = CpuKernels(routines, dtype, 2, quantization), reference(quantization)
    for rows, outputs, inputs in SHAPES:
        gate, up = noise(2, outputs, inputs, dtype=dtype)
        x, bias = noise(rows, inputs + 3)[:, 3:], noise(2 * outputs, dtype=dtype)
        assert_close(*(k.linear(x, k.pack(up, bias[:outputs])) for k in both), atol=1e-4, rtol=0)
        for activation in "silu", "gelu_tanh":
            results = (k.gated_linear(x, k.pack_gated(gate, up, bias), activation) for k in both)
            assert_close(*results, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gelu_matches_the_reference(routines, dtype):
    for shape in (0, 4), (3, 5), (1, 7, 1301):
        x = (8 * torch.randn(shape)).to(dtype).mT
        assert_close(CpuKernels(routines, dtype, 2).gelu_tanh(x), reference(None).gelu_tanh(x))


@each_weight
def test_rows_of_a_weight_come_back_exactly(routines, dtype, quantization):
    both = CpuKernels(routines, dtype, 2, quantization), reference(quantization)
    weight, rows = noise(1100, 37, dtype=dtype), torch.randint(1100, (50,), dtype=torch.int32)
    assert torch.equal(*(k.weight_rows(k.pack(weight), rows) for k in both))
    for row in -1, 1100:
        with pytest.raises(IndexError):
            both[0].weight_rows(both[0].pack(weight), torch.tensor([row]))


@each_weight
def test_a_row_does_not_depend_on_its_batch_or_the_threads(routines, dtype, quantization):
    alone, crowded = (CpuKernels(routines, dtype, threads, quantization) for threads in (1, 3))
    linear, x = alone.pack(torch.randn(70, 2100)), torch.randn(130, 2100)  # several row blocks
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
    assert_close(kernels.linear(x, kernels.pack(factors)), expected, atol=0, rtol=0, equal_nan=True)


def test_int8_halves_the_weight_and_stays_close(routines):
    weight, x = noise(960, 2048), noise(4, 2048)
    whole, half = (CpuKernels(routines, torch.bfloat16, 1, q) for q in (None, "int8"))
    assert half.pack(weight).weight.nbytes < 0.55 * whole.pack(weight).weight.nbytes
    exact, rounded = (k.linear(x, k.pack(weight)) for k in (whole, half))
    assert 0 < (exact - rounded).norm() < 0.01 * exact.norm()


def test_several_callers_share_the_threads(routines):
    def call_often(threads):
        kernels = CpuKernels(routines, torch.float32, threads)
        linear = kernels.pack(weight)
        return all(torch.equal(kernels.linear(x, linear), x @ weight.T) for _ in range(100))

    weight, x = torch.randint(-9, 9, (300, 40)).float(), torch.randint(-9, 9, (20, 40)).float()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(call_often, [2, 3, 5]))
