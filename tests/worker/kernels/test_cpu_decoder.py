import pytest
import torch

from shoal.worker.collectives.interface import Solo
from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.interface import AttentionSpec, Decoder, DecoderLayer, Kernels
from tests.worker.kernels.cases import DTYPES, Pages, in_steps, ints, noise, reference

HIDDEN, INNER, DIM, LENGTHS = 72, 100, 20, [90, 1, 33]


def random_decoder(kernels, pages, dtype):
    def weights(*shape):
        return noise(*shape, dtype=dtype) / 8

    torch.manual_seed(0)
    layers = [
        DecoderLayer(
            attention_norm=noise(HIDDEN),
            qkv=kernels.pack(weights(9 * DIM, HIDDEN), weights(9 * DIM)),
            query_norm=noise(DIM) if window else None,
            key_norm=noise(DIM) if window else None,
            output=kernels.pack(weights(HIDDEN, 5 * DIM)),
            mlp_norm=noise(HIDDEN),
            gate_up=kernels.pack_gated(*weights(2, INNER, HIDDEN)),
            down=kernels.pack(weights(HIDDEN, INNER), weights(HIDDEN)),
            attention=AttentionSpec(ints([0, 0, 0, 1, 1]), DIM, DIM**-0.5, window),
            cache=pages.cache(2, DIM, dtype),
            group=0,
        )
        for window in (None, 24)
    ]
    angles = 6 * torch.rand(max(LENGTHS), DIM // 2)
    return Decoder(layers, noise(HIDDEN), 1e-5, "silu", torch.cat([angles.cos(), angles.sin()], 1))


def run(kernels, dtype, chunk=40, block_size=16, bind=None, scored=slice(None)):
    pages = Pages(LENGTHS, block_size)
    forward = (bind or type(kernels).bind)(kernels, random_decoder(kernels, pages, dtype), Solo())

    def compute(rows, batch):
        wanted, states = ints(range(len(rows))[scored]), torch.full_like(rows, torch.nan)
        states[wanted] = forward(rows, [batch], wanted)
        return states

    return in_steps(pages, chunk, [noise(length, HIDDEN) for length in LENGTHS], compute)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fused_pass_matches_the_reference(routines, dtype):
    actual, expected = run(CpuKernels(routines, dtype, 2), dtype), run(reference(), dtype)
    tolerance = max(2e-6, 1.5 * torch.finfo(dtype).eps)
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_every_way_through_the_decoder_gives_the_same_bits(routines, quantization):
    def states(threads, **way):
        kernels = CpuKernels(routines, torch.bfloat16, threads, quantization)
        return run(kernels, torch.bfloat16, **way)

    expected = states(1)
    assert torch.equal(states(2, chunk=1), expected)
    assert torch.equal(states(3, chunk=90, block_size=4), expected)
    assert torch.equal(states(2, bind=Kernels.bind), expected)  # one call per operation
    some = states(2, chunk=7, scored=slice(9, None, 4))  # some steps score nothing
    scored = ~some.isnan()
    assert 0 < scored.sum() < expected.numel()
    assert torch.equal(some[scored], expected[scored])
