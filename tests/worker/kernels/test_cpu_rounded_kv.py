import pytest
import torch
from torch.testing import assert_close

from shoal.worker.kernels.cpu.kernels import CpuKernels
from tests.worker.kernels.cases import Pages, noise, reference
from tests.worker.kernels.test_cpu_attention import HEADS, attend, attend_to_latents

LENGTHS = [70, 1]
CODES = pytest.mark.parametrize("code", [torch.int8, torch.uint8], ids=["int8", "fp8"])


@CODES
def test_rounded_kv_matches_the_reference_and_repeats(routines, code):
    """Elements differ so much in size that every kind of code occurs, and one head is zeros."""
    torch.manual_seed(0)
    for head_dim, block_size in (64, 16), (5, 4), (34, 32):
        inputs = [
            noise(n, sum(HEADS), head_dim) * (-8 * torch.rand(head_dim)).exp() for n in LENGTHS
        ]
        inputs[0][3, -4:] = 0

        def run(kernels, chunk=40, size=block_size, inputs=inputs):
            return attend(kernels, Pages(LENGTHS, size), chunk, inputs, code, window=21)

        actual = run(CpuKernels(routines, torch.bfloat16, 1))
        assert_close(actual, run(reference()), atol=1e-6, rtol=1e-5)
        assert torch.equal(run(CpuKernels(routines, torch.bfloat16, 2), 7, 8), actual)


def test_rounded_latents_match_the_reference_and_repeat(routines):
    torch.manual_seed(0)
    kernels = CpuKernels(routines, torch.bfloat16, 2)
    inputs = [noise(length, 4, 78) for length in LENGTHS]

    def run(kernels, chunk=70, size=32):
        return attend_to_latents(kernels, Pages(LENGTHS, size), chunk, inputs, torch.uint8, 66)

    assert_close(run(kernels), run(reference()), atol=1e-4, rtol=0)
    assert torch.equal(run(kernels, chunk=9, size=4), run(kernels))


@CODES
@pytest.mark.parametrize("head", [HEADS[0], sum(HEADS[:2])], ids=["a key", "a value"])
def test_nan_does_not_turn_into_a_number(routines, code, head):
    torch.manual_seed(0)
    inputs = noise(9, sum(HEADS), 20)
    inputs[4, head, 17] = torch.nan
    out = attend(CpuKernels(routines, torch.bfloat16, 1), Pages([9], 4), 4, [inputs], code)
    assert out[:4].isfinite().all()
    assert out[4:, 0].isnan().any(-1).all()
    assert out[:, -1].isfinite().all(), "it reached another KV head"
